// CUB's sums and argmins of dense rows, with scratch that is already allocated. Its float sums are
// not exact. One row goes to DeviceReduce, since a segment gets only one block.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cstdint>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_segmented_reduce.cuh>

namespace {

struct RowStart {
  int length;
  __host__ __device__ int operator()(int row) const { return row * length; }
};

auto row_starts(int length) {
  return thrust::make_transform_iterator(thrust::counting_iterator<int>(0), RowStart{length});
}

template <typename T>
int argmin(const T* in, cub::KeyValuePair<int, T>* out, int rows, int length, void* scratch,
           size_t bytes, cudaStream_t stream) {
  if (rows == 1) {
    return cub::DeviceReduce::ArgMin(scratch, bytes, in, &out->value, &out->key, length, stream);
  }
  const auto starts = row_starts(length);
  return cub::DeviceSegmentedReduce::ArgMin(scratch, bytes, in, out, rows, starts, starts + 1,
                                            stream);
}

}  // namespace

extern "C" int sum_float32(const float* in, float* out, int rows, int length, void* scratch,
                           size_t bytes, cudaStream_t stream) {
  if (rows == 1) return cub::DeviceReduce::Sum(scratch, bytes, in, out, length, stream);
  const auto starts = row_starts(length);
  return cub::DeviceSegmentedReduce::Sum(scratch, bytes, in, out, rows, starts, starts + 1, stream);
}

extern "C" int argmin_float32(const float* in, cub::KeyValuePair<int, float>* out, int rows,
                              int length, void* scratch, size_t bytes, cudaStream_t stream) {
  return argmin(in, out, rows, length, scratch, bytes, stream);
}

extern "C" int argmin_int64(const int64_t* in, cub::KeyValuePair<int, int64_t>* out, int rows,
                            int length, void* scratch, size_t bytes, cudaStream_t stream) {
  return argmin(in, out, rows, length, scratch, bytes, stream);
}
