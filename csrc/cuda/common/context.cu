#include "cuda/common/launch.cuh"

namespace torchops::cuda {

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
