// CUB's running sum of a vector, with scratch that is already allocated. Its float sums are neither
// exact nor repeatable.
#include <cub/device/device_scan.cuh>

extern "C" int scan_float32(const float* in, float* out, int length, void* scratch, size_t bytes,
                            cudaStream_t stream) {
  return cub::DeviceScan::InclusiveSum(scratch, bytes, in, out, length, stream);
}
