// Relaxed atomics on words in global memory, for code that runs on either device.
#pragma once

#include "core/numeric/portable.h"

namespace torchops {

template <typename Word>
TORCHOPS_INLINE void atomic_add(Word& word, Word value) {
  static_assert(sizeof(Word) == 8);
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(&word), static_cast<unsigned long long>(value));
#else
  __atomic_fetch_add(&word, value, __ATOMIC_RELAXED);
#endif
}

TORCHOPS_INLINE void atomic_max(uint64_t& word, uint64_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<unsigned long long*>(&word), value);
#else
  uint64_t seen = __atomic_load_n(&word, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(&word, &seen, value, /*weak=*/true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

TORCHOPS_INLINE void atomic_or(uint32_t& word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(&word, bits);
#else
  __atomic_fetch_or(&word, bits, __ATOMIC_RELAXED);
#endif
}

}  // namespace torchops
