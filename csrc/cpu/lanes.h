// Accumulators stored word by word, one array per word, so that a loop over them vectorizes.
#pragma once

#include "core/portable.h"

// Promises that no iteration of the next loop touches what another one writes.
#ifdef __clang__
#define TORCHOPS_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TORCHOPS_INDEPENDENT _Pragma("GCC ivdep")
#endif

// TORCHOPS_VECTORIZED with a version for AVX-512, for the few loops that repay its compile time.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define TORCHOPS_WIDELY_VECTORIZED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define TORCHOPS_WIDELY_VECTORIZED
#endif

namespace torchops::cpu {

// A view. Lane is an aggregate of one to three members of the type Lane::Word.
template <typename Lane>
struct Lanes {
  using Word = typename Lane::Word;
  static constexpr int kWords = sizeof(Lane) / sizeof(Word);

  Word* words;
  int64_t stride;

  // The padding keeps the arrays of a power of two of lanes out of each other's cache sets.
  static constexpr int64_t stride_for(int64_t count) { return round_up(count, 64) + 72; }
  static constexpr int64_t words_for(int64_t count) { return kWords * stride_for(count); }

  TORCHOPS_INLINE Lanes from(int64_t first) const { return {words + first, stride}; }

  TORCHOPS_INLINE Lane load(int64_t i) const {
    if constexpr (kWords == 1) {
      return {words[i]};
    } else if constexpr (kWords == 2) {
      return {words[i], words[i + stride]};
    } else {
      return {words[i], words[i + stride], words[i + 2 * stride]};
    }
  }

  TORCHOPS_INLINE void store(int64_t i, Lane lane) const {
    if constexpr (kWords == 1) {
      const auto [first] = lane;
      words[i] = first;
    } else if constexpr (kWords == 2) {
      const auto [first, second] = lane;
      words[i] = first;
      words[i + stride] = second;
    } else {
      const auto [first, second, third] = lane;
      words[i] = first;
      words[i + stride] = second;
      words[i + 2 * stride] = third;
    }
  }

  TORCHOPS_INLINE void fill(int64_t count, Lane lane) const {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) store(i, lane);
  }
};

}  // namespace torchops::cpu
