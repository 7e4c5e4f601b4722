// Accumulators stored word by word, one array per word, so that a loop over them vectorizes.
#pragma once

#include "core/numeric/portable.h"
#include "cpu/common/runtime.h"

// Promises that no iteration of the next loop touches what another one writes.
#ifdef __clang__
#define TORCHOPS_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TORCHOPS_INDEPENDENT _Pragma("GCC ivdep")
#endif

// TORCHOPS_WIDELY_VECTORIZED is TORCHOPS_VECTORIZED with a version for AVX-512, for the few loops
// that repay its compile time. A LANE_KERNEL is also out of line, as every cloned function is, so
// that the compiler cannot move its arithmetic across a change of rounding mode.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define TORCHOPS_WIDELY_VECTORIZED \
  __attribute__((target_clones(TORCHOPS_AVX512, TORCHOPS_AVX2, "default")))
#define TORCHOPS_LANE_KERNEL TORCHOPS_VECTORIZED
#define TORCHOPS_WIDE_LANE_KERNEL TORCHOPS_WIDELY_VECTORIZED
#else
#define TORCHOPS_WIDELY_VECTORIZED
#define TORCHOPS_LANE_KERNEL TORCHOPS_OUTLINE
#define TORCHOPS_WIDE_LANE_KERNEL TORCHOPS_OUTLINE
#endif

namespace torchops::cpu {

// For lanes that need no guard such as RoundingUpward while they are added and merged.
struct UsualArithmetic {};

// The processor's own prefetcher stops at each page. An address past the data is harmless.
TORCHOPS_INLINE void prefetch_ahead(const void* address) {
  constexpr uintptr_t kBytes = 2048;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + kBytes));
}

// Asks for the start of a row; the processor follows a longer one by itself.
TORCHOPS_INLINE void prefetch_row(const void* row, int64_t bytes) {
  constexpr int64_t kLine = 64;
  const auto* first = static_cast<const char*>(row);
  for (int64_t i = 0; i < lesser(bytes, 16 * kLine); i += kLine) __builtin_prefetch(first + i);
}

// A view. Lane is an aggregate of one to three members of the type Lane::Word, or of two pairs of
// them and a fifth. With kPacked, the words of a lane lie together instead, which suits lanes that
// are visited at random.
template <typename Lane, bool kPacked = false>
struct Lanes {
  using Word = typename Lane::Word;
  static constexpr int kWords = sizeof(Lane) / sizeof(Word);

  Word* words;
  int64_t stride;

  // The padding keeps the arrays of a power of two of lanes out of each other's cache sets.
  static constexpr int64_t stride_for(int64_t count) { return round_up(count, 64) + 72; }
  static constexpr int64_t words_for(int64_t count) { return kWords * stride_for(count); }

  TORCHOPS_INLINE Word& word(int64_t i, int number) const {
    return words[kPacked ? i * kWords + number : i + number * stride];
  }

  TORCHOPS_INLINE Lanes from(int64_t first) const { return {&word(first, 0), stride}; }

  TORCHOPS_INLINE Lane load(int64_t i) const {
    if constexpr (kWords == 1) {
      return {word(i, 0)};
    } else if constexpr (kWords == 2) {
      return {word(i, 0), word(i, 1)};
    } else if constexpr (kWords == 3) {
      return {word(i, 0), word(i, 1), word(i, 2)};
    } else {
      return {{word(i, 0), word(i, 1)}, {word(i, 2), word(i, 3)}, word(i, 4)};
    }
  }

  TORCHOPS_INLINE void store(int64_t i, Lane lane) const {
    if constexpr (kWords == 1) {
      const auto [first] = lane;
      word(i, 0) = first;
    } else if constexpr (kWords == 2) {
      const auto [first, second] = lane;
      word(i, 0) = first;
      word(i, 1) = second;
    } else if constexpr (kWords == 3) {
      const auto [first, second, third] = lane;
      word(i, 0) = first;
      word(i, 1) = second;
      word(i, 2) = third;
    } else {
      const auto [first, second, third] = lane;
      word(i, 0) = first.high;
      word(i, 1) = first.low;
      word(i, 2) = second.high;
      word(i, 3) = second.low;
      word(i, 4) = third;
    }
  }

  TORCHOPS_INLINE void fill(int64_t count, Lane lane) const {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) store(i, lane);
  }
};

}  // namespace torchops::cpu
