#include "ops/runtime/cuda_call.h"

#include "ops/runtime/index_error.h"

#if TORCHOPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <atomic>
#include <mutex>
#endif

namespace torchops::ops {

#if TORCHOPS_WITH_CUDA

namespace {

struct DeviceState {
  std::once_flag initialized;
  DeviceLimits limits{};
  std::atomic<FaultRecord*> fault{nullptr};
};

std::array<DeviceState, C10_COMPILE_TIME_MAX_GPUS> device_states;

void raise_recorded_fault(FaultRecord& record) {
  const std::atomic_ref<uint32_t> taken(record.taken);
  uint32_t before = taken;
  const uint32_t published = std::atomic_ref<uint32_t>(record.published);
  if (published == before) return;
  const IndexFault fault = record.fault;
  // Exactly one thread raises it.
  if (!taken.compare_exchange_strong(before, published)) return;
  raise_index_error(fault);
}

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

bool checks_are_synchronous() {
  static const bool enabled = c10::utils::get_env("TORCHOPS_SYNC_CHECKS") == "1";
  return enabled;
}

}  // namespace

CudaCall::CudaCall(at::Device device) : guard_(device) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
  DeviceState& state = device_states.at(stream.device_index());
  std::call_once(state.initialized, [&] {
    state.limits = with_shared_memory_cap(cuda::query_limits(stream.device_index()));
    state.fault = cuda::allocate_fault_record();
  });
  context_ = {stream.stream(), stream.device_index(),
              cuda::limits_of_stream(state.limits, stream.stream()), state.fault};
  raise_recorded_fault(*context_.fault);
}

void CudaCall::finish() const {
  if (!checks_are_synchronous() ||
      c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return;
  }
  c10::cuda::stream_synchronize(context_.stream);
  raise_recorded_fault(*context_.fault);
}

void raise_pending_errors() {
  for (size_t device = 0; device < device_states.size(); ++device) {
    FaultRecord* record = device_states[device].fault;
    if (record == nullptr) continue;
    const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
    c10::cuda::device_synchronize();
    raise_recorded_fault(*record);
  }
}

#else

CudaCall::CudaCall(at::Device device) {
  TORCH_CHECK(
      false, "torchops was built for the CPU only and cannot run on ", device,
      ". Install the nvcc that matches torch.version.cuda, unset TORCHOPS_CPU_ONLY, and run "
      "`pip install --no-build-isolation --no-deps --force-reinstall <path to torchops>`.");
}

void CudaCall::finish() const {}

void raise_pending_errors() {}

#endif

void* CudaCall::scratch(int64_t bytes) {
  if (bytes > 0) scratch_ = c10::GetAllocator(at::kCUDA)->allocate(static_cast<size_t>(bytes));
  return scratch_.get();
}

}  // namespace torchops::ops
