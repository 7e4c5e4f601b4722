#include <cuda.h>

#include <string>

#include "cuda/common/launch.cuh"

namespace torchops::cuda {
namespace {

// Null if the driver is older than `version`, by default that of green contexts. The extension does
// not link to the driver, so that it loads on a machine without one.
template <typename Function>
Function* driver_function(const char* name, unsigned version = 12040) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault) !=
      cudaSuccess) {
    cudaGetLastError();  // or the next launch would report it
  }
  return reinterpret_cast<Function*>(function);
}

template <typename Record>
Record* allocate_mapped() {
  // The first call may come during a capture, whose default mode forbids allocation.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  Record* record = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&record, sizeof(Record), cudaHostAllocMapped | cudaHostAllocPortable);
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  check(status);
  *record = {};
  return record;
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
      driver_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  static const auto get_resource =
      driver_function<decltype(cuGreenCtxGetDevResource)>("cuGreenCtxGetDevResource");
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

FaultRecord* allocate_fault_record() { return allocate_mapped<FaultRecord>(); }

uint32_t* allocate_progress_word() { return allocate_mapped<uint32_t>(); }

void write_in_turn(CUstream_st* stream, uint32_t* word, uint32_t value) {
  static const auto write =
      driver_function<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32", 11070);
  const CUresult status = write(stream, reinterpret_cast<CUdeviceptr>(word), value, 0);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("torchops: cannot mark a stream's progress; CUDA driver error " +
                             std::to_string(status));
  }
}

}  // namespace torchops::cuda
