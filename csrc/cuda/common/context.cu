#include <cuda.h>

#include "cuda/common/launch.cuh"

namespace torchops::cuda {
namespace {

// Null if the driver is older than green contexts. The extension does not link to the driver, so
// that it loads on a machine without one.
template <typename Function>
Function* green_context_function(const char* name) {
  constexpr unsigned kFirstVersion = 12040;
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, kFirstVersion, cudaEnableDefault) !=
      cudaSuccess) {
    cudaGetLastError();  // or the next launch would report it
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

DeviceLimits query_limits(int device) {
  const auto attribute = [device](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device));
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

DeviceLimits limits_of_stream(DeviceLimits limits, CUstream_st* stream) {
  static const auto get_context =
      green_context_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  static const auto get_resource =
      green_context_function<decltype(cuGreenCtxGetDevResource)>("cuGreenCtxGetDevResource");
  // A thread that has no context yet gets an error, and will be given the whole device.
  CUgreenCtx green = nullptr;
  if (get_context == nullptr || get_context(stream, &green) != CUDA_SUCCESS || green == nullptr) {
    return limits;
  }
  CUdevResource resource{};
  if (get_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) {
    throw std::runtime_error("torchops: cannot count the multiprocessors of the green context");
  }
  limits.multiprocessors = static_cast<int>(resource.sm.smCount);
  return limits;
}

FaultRecord* allocate_fault_record() {
  // The first call may come during a capture, whose default mode forbids allocation.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  FaultRecord* record = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&record, sizeof(FaultRecord), cudaHostAllocMapped | cudaHostAllocPortable);
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  check(status);
  *record = {};
  return record;
}

}  // namespace torchops::cuda
