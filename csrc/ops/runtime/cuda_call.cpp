#include "ops/runtime/cuda_call.h"

#include "ops/runtime/fault_inbox.h"

#if TORCHOPS_WITH_CUDA
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <mutex>
#endif

namespace torchops::ops {

#if TORCHOPS_WITH_CUDA

namespace {

struct DeviceState {
  std::once_flag initialized;
  DeviceLimits limits{};
};

std::array<DeviceState, C10_COMPILE_TIME_MAX_GPUS> device_states;

// Lets a large GPU run the plans of a small one, in tests.
DeviceLimits with_shared_memory_cap(DeviceLimits limits) {
  if (const auto cap = c10::utils::get_env("TORCHOPS_MAX_SHARED_BYTES")) {
    constexpr int kSmallestDevice = 64 << 10;
    const int64_t bytes = std::strtoll(cap->c_str(), nullptr, 10);
    TORCH_CHECK_VALUE(bytes >= kSmallestDevice, "TORCHOPS_MAX_SHARED_BYTES must be at least ",
                      kSmallestDevice, ", but is '", *cap, "'");
    limits.shared_bytes_per_block =
        static_cast<int>(std::min<int64_t>(limits.shared_bytes_per_block, bytes));
  }
  return limits;
}

}  // namespace

CudaCall::CudaCall(at::Device device) : guard_(device) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
  DeviceState& state = device_states.at(stream.device_index());
  std::call_once(state.initialized, [&] {
    state.limits = with_shared_memory_cap(cuda::query_limits(stream.device_index()));
  });
  inbox_ = &inbox_of_caller(stream.device_index());
  context_ = {stream.stream(), stream.device_index(),
              cuda::limits_of_stream(state.limits, stream.stream()), raise_or_get_record(*inbox_)};
}

void CudaCall::finish() const {
  note_index_checks(
      *inbox_, c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(context_.device)));
}

#else

CudaCall::CudaCall(at::Device device) {
  TORCH_CHECK(
      false, "torchops was built for the CPU only and cannot run on ", device,
      ". Install the nvcc that matches torch.version.cuda, unset TORCHOPS_CPU_ONLY, and run "
      "`pip install --no-build-isolation --no-deps --force-reinstall <path to torchops>`.");
}

void CudaCall::finish() const {}

#endif

void* CudaCall::scratch(int64_t bytes) {
  if (bytes > 0) scratch_ = c10::GetAllocator(at::kCUDA)->allocate(static_cast<size_t>(bytes));
  return scratch_.get();
}

}  // namespace torchops::ops
