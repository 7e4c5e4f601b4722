// What every CUDA operator does around its launches: device, stream, scratch and pending errors.
#pragma once

#include "cuda/common/context.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// Calls into torchops::cuda go under `if constexpr (kWithCuda)`, so that a CPU-only build links.
inline constexpr bool kWithCuda = TORCHOPS_WITH_CUDA;

class FaultInbox;

// Makes `device` current and describes its current stream. Raises a fault that an earlier call of
// this thread left, or, in a CPU-only build, says how to rebuild.
class CudaCall {
 public:
  explicit CudaCall(at::Device device);

  const cuda::Context& context() const { return context_; }

  // From PyTorch's allocator; valid for the launches of this call. Call it once.
  void* scratch(int64_t bytes);

  // Call after launches that check indices, so that the next optimizer step waits for them. With
  // TORCHOPS_SYNC_CHECKS=1 it waits and raises.
  void finish() const;

 private:
  c10::OptionalDeviceGuard guard_;
  cuda::Context context_{};
  FaultInbox* inbox_ = nullptr;
  c10::DataPtr scratch_;
};

}  // namespace torchops::ops
