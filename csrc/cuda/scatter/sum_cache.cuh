// A block's cache for integer atomics on global memory, so that a busy word gets few of them.
#pragma once

#include "cuda/scatter/cells.cuh"
#include "cuda/scatter/hash.cuh"

namespace torchops::cuda {

// Direct-mapped. The first term to ask for an entry marks it and goes on to the target, beside its
// neighbours; only later terms for that element stay here.
template <typename Bits, int kThreads>
struct SumCache {
  using Cell = IntegerSumCell<Bits>;
  static constexpr int kEntries = 2 * kThreads;
  uint32_t tags[kEntries];  // the element's offset + 1, or 0
  int32_t words[Cell::kWords * kEntries];

  // Written in PTX because, in a kernel with a fence, atomicAdd would send the old value back.
  __device__ __forceinline__ static void add_to_target(Bits* target, Bits term) {
    if constexpr (sizeof(Bits) == 8) {
      asm volatile("red.global.add.u64 [%0], %1;" : : "l"(target), "l"(term));
    } else {
      asm volatile("red.global.add.u32 [%0], %1;" : : "l"(target), "r"(term));
    }
  }

  __device__ __forceinline__ void add(Bits* target, uint32_t offset, Bits term) {
    // Neighbouring elements keep to different banks.
    const uint32_t entry = (offset + (offset / kWarp * kGolden32 >> 16)) % kEntries;
    uint32_t unused;
    if (atomicCAS(tags + entry, 0, offset + 1) == offset + 1) {
      Cell{}.deposit(words + entry, kEntries, term, unused);
    } else {
      add_to_target(target + offset, term);
    }
  }

  __device__ __forceinline__ void clear(int entry) {
    tags[entry] = 0;
    for (int word = 0; word < Cell::kWords; ++word) words[word * kEntries + entry] = 0;
  }

  __device__ __forceinline__ void flush(Bits* target) {
    __syncthreads();
    for (int entry = threadIdx.x; entry < kEntries; entry += kThreads) {
      const Bits sum = Cell::sum(words + entry, kEntries);
      if (sum != 0) add_to_target(target + (tags[entry] - 1), sum);
      clear(entry);
    }
    __syncthreads();
  }
};

}  // namespace torchops::cuda
