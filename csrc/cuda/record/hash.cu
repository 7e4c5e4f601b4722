// Hashes several tensors in one launch, since a small model's step is bound by launches. Each has a
// row of the grid.
#include "cuda/common/launch.cuh"
#include "cuda/record/hash.h"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsInFlight = 8;  // in each thread
constexpr int kMaxBlocks = 1024;   // for one tensor; enough to fill a large GPU
constexpr int kArraysPerLaunch = 16;

struct Arrays {
  WordArray array[kArraysPerLaunch];
};

template <typename Word, typename Locate>
__device__ uint64_t hash_share(const WordArray& array, const Locate& locate) {
  constexpr int kTile = kThreads * kWordsInFlight;
  const auto* const data = static_cast<const Word*>(array.data);
  const int64_t words = array.words;
  uint64_t sum = 0;
  for (int64_t first = int64_t{blockIdx.x} * kTile + threadIdx.x; first < words;
       first += int64_t{gridDim.x} * kTile) {
    uint32_t word[kWordsInFlight], position[kWordsInFlight];
#pragma unroll
    for (int k = 0; k < kWordsInFlight; ++k) {
      const int64_t index = first + k * kThreads;
      const WordArray::Place place = locate(index < words ? index : first);
      word[k] = index < words ? data[place.offset] : 0;  // a zero adds nothing
      position[k] = place.position;
    }
#pragma unroll
    for (int k = 0; k < kWordsInFlight; ++k) sum += hash_term(word[k], seed_of_key(position[k]));
  }
  return sum;
}

template <typename Word>
__device__ uint64_t hash_share(const WordArray& array) {
  if (array.dims == 1 && array.dim[0].stride == 1 && array.dim[0].step == 1) {
    return hash_share<Word>(
        array, [](int64_t index) { return WordArray::Place{index, static_cast<uint32_t>(index)}; });
  }
  return hash_share<Word>(array, [&](int64_t index) {
    return array.words <= UINT32_MAX ? array.place(static_cast<uint32_t>(index))
                                     : array.place(index);
  });
}

__global__ void __launch_bounds__(kThreads)
    hash_arrays(const __grid_constant__ Arrays arrays, uint64_t* sums) {
  const WordArray& array = arrays.array[blockIdx.y];
  if (int64_t{blockIdx.x} * kThreads * kWordsInFlight >= array.words) return;
  unsigned long long sum = array.word_bytes == 4   ? hash_share<uint32_t>(array)
                           : array.word_bytes == 2 ? hash_share<uint16_t>(array)
                                                   : hash_share<uint8_t>(array);
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    sum += __shfl_down_sync(kAllLanes, sum, offset);
  }
  __shared__ unsigned long long warp_sums[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += warp_sums[warp];
  atomicAdd(reinterpret_cast<unsigned long long*>(sums + blockIdx.y), sum);
}

}  // namespace

void add_hashes(const WordArray* arrays, int count, uint64_t* sums, const Context& context) {
  for (int first = 0; first < count; first += kArraysPerLaunch) {
    const int rows = lesser(count - first, kArraysPerLaunch);
    Arrays batch;
    int64_t most_words = 1;
    for (int row = 0; row < rows; ++row) {
      batch.array[row] = arrays[first + row];
      most_words = greater(most_words, batch.array[row].words);
    }
    const int64_t blocks =
        lesser<int64_t>(ceil_div(most_words, kThreads * kWordsInFlight), kMaxBlocks);
    const dim3 grid(static_cast<unsigned>(blocks), static_cast<unsigned>(rows));
    launch<hash_arrays>(context, {grid, kThreads}, batch, sums + first);
  }
}

}  // namespace torchops::cuda
