// thrust::shuffle at its best: a counting input, no wait, and scratch that is already allocated.
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/random.h>
#include <thrust/shuffle.h>

#include <cstdint>
#include <new>

namespace {

struct Scratch {
  using value_type = char;
  char* next;
  std::ptrdiff_t left;

  char* allocate(std::ptrdiff_t bytes) {
    const std::ptrdiff_t aligned = (bytes + 255) / 256 * 256;
    if (aligned > left) throw std::bad_alloc();
    left -= aligned;
    next += aligned;
    return next - aligned;
  }
  void deallocate(char*, size_t) {}
};

template <typename T>
void shuffle_into(T* out, int64_t n, Scratch scratch, cudaStream_t stream) {
  static thrust::default_random_engine engine;
  const thrust::counting_iterator<T> first(0);
  thrust::shuffle_copy(thrust::cuda::par_nosync(scratch).on(stream), first, first + n, out, engine);
}

}  // namespace

extern "C" void shuffle(void* out, int64_t n, int64_t item_bytes, char* scratch,
                        int64_t scratch_bytes, cudaStream_t stream) {
  if (item_bytes == 4) {
    shuffle_into(static_cast<int32_t*>(out), n, {scratch, scratch_bytes}, stream);
  } else {
    shuffle_into(static_cast<int64_t*>(out), n, {scratch, scratch_bytes}, stream);
  }
}
