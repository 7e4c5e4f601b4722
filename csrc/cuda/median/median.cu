// A thread ranks the elements of a short line against each other. A block selects the median of a
// longer one a byte at a time, from the highest, by counting the keys that still match.
#include "cuda/median/median.h"

#include "cuda/common/grid_stride.cuh"

namespace torchops::cuda {
namespace {

// Ranking takes the square of this many comparisons.
constexpr int64_t kShortMaxLength = 32;
constexpr int kByteValues = 256;
constexpr int kMaxThreads = 1024;
constexpr int kElementsPerThread = 8;

template <typename Bits>
__global__ void rank_short_lines(const __grid_constant__ MedianJob<Bits> job) {
  for (int64_t number = first_thread(); number < job.count(); number += all_threads()) {
    const Line<const Bits> line = job.line(number);
    Bits keys[kShortMaxLength];
    int nans = 0;
    for (int i = 0; i < job.length; ++i) {
      keys[i] = job.key(line[i]);
      nans += job.is_nan_key(keys[i]);
    }
    const int64_t rank = job.rank(nans);
    for (int candidate = 0; candidate < job.length; ++candidate) {
      int below = 0;
      int up_to = 0;
      for (int i = 0; i < job.length; ++i) {
        below += keys[i] < keys[candidate];
        up_to += keys[i] <= keys[candidate];
      }
      if (below > rank || up_to <= rank) continue;
      job.write(number, line, candidate);
      break;
    }
  }
}

struct Selection {
  int counts[kByteValues];
  int nans, byte, rank, first;
};

// For one warp: finds the byte value that holds the key of `rank`, and that key's rank within it.
__device__ __forceinline__ void select_byte(Selection& selection, int rank) {
  constexpr int kPerLane = kByteValues / kWarp;
  const int* counts = selection.counts + threadIdx.x * kPerLane;
  int own = 0;
  for (int i = 0; i < kPerLane; ++i) own += counts[i];
  int end = own;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, end, distance);
    if (threadIdx.x >= distance) end += below;
  }
  rank -= end - own;
  if (rank < 0 || rank >= own) return;
  int i = 0;
  for (; rank >= counts[i]; ++i) rank -= counts[i];
  selection.byte = threadIdx.x * kPerLane + i;
  selection.rank = rank;
}

template <typename Bits>
__global__ __launch_bounds__(kMaxThreads) void select_in_long_lines(
    const __grid_constant__ MedianJob<Bits> job) {
  __shared__ Selection selection;
  constexpr int kTopShift = 8 * sizeof(Bits) - 8;
  for (int64_t number = blockIdx.x; number < job.count(); number += gridDim.x) {
    const Line<const Bits> line = job.line(number);
    if (threadIdx.x == 0) {
      selection.nans = 0;
      selection.first = INT32_MAX;
    }
    Bits found = 0;  // the bytes above `shift`
    int rank = 0;
    for (int shift = kTopShift; shift >= 0; shift -= 8) {
      for (int i = threadIdx.x; i < kByteValues; i += blockDim.x) selection.counts[i] = 0;
      __syncthreads();
#pragma unroll 4
      for (int64_t i = threadIdx.x; i < job.length; i += blockDim.x) {
        const Bits key = job.key(line[i]);
        if ((key >> shift) >> 8 != found) continue;
        atomicAdd(&selection.counts[(key >> shift) % kByteValues], 1);
        if (shift == kTopShift && job.is_nan_key(key)) atomicAdd(&selection.nans, 1);
      }
      __syncthreads();
      if (threadIdx.x < kWarp) {
        select_byte(selection, shift == kTopShift ? job.rank(selection.nans) : rank);
      }
      __syncthreads();
      found = found << 8 | selection.byte;
      rank = selection.rank;
    }
    for (int64_t i = threadIdx.x; i < job.length; i += blockDim.x) {
      if (job.key(line[i]) != found) continue;
      atomicMin(&selection.first, static_cast<int>(i));
      break;
    }
    __syncthreads();
    if (threadIdx.x == 0) job.write(number, line, selection.first);
  }
}

}  // namespace

void median(const MedianProblem& problem, const Context& context) {
  visit_bits(problem.dtype, [&]<typename Bits>(Bits) {
    const MedianJob<Bits> job(problem);
    if (job.length <= kShortMaxLength) {
      return launch<rank_short_lines<Bits>>(context, grid_for(job.count()), job);
    }
    const int64_t threads = round_up(ceil_div(job.length, kElementsPerThread), kWarp);
    const Grid grid{dim3(lesser<int64_t>(job.count(), INT32_MAX)),
                    dim3(lesser<int64_t>(threads, kMaxThreads))};
    launch<select_in_long_lines<Bits>>(context, grid, job);
  });
}

}  // namespace torchops::cuda
