// Running sums: every prefix of every line is its exact sum, rounded once.
#pragma once

#include "core/numeric/digit_sum.h"
#include "core/problem/lines.h"

namespace torchops {

// Integers wrap; the type is not Bool.
struct ScanProblem : Lines {
  void* out = nullptr;  // contiguous; it may be `in`

  // The exact redo needs the terms, so such a scan first makes a trial that stores nothing.
  template <typename T>
  TORCHOPS_INLINE bool needs_trial() const {
    return kIsFloat<T> && in == out;
  }

  template <typename T>
  TORCHOPS_INLINE Line<T> output(int64_t o, int64_t k) const {
    return {static_cast<T*>(out) + o * length * inner + k, inner};
  }
};

// Stands in the output for a prefix that an interval did not prove: a NaN, but not the computed
// one.
template <typename T>
inline constexpr auto kUnprovedPrefix = static_cast<BitsOf<T>>(~uint64_t{0});

// The exact walks read this many terms before they add any, so that a GPU waits for memory once.
inline constexpr int kExactBatch = 4;

// The sum of the terms at [begin, end).
template <typename T>
TORCHOPS_INLINE PrefixSum<T> sum_of_terms(Line<const T> terms, int64_t begin, int64_t end) {
  PrefixSum<T> running{};
  for (int64_t first = begin; first < end; first += kExactBatch) {
    T batch[kExactBatch];
    for (int i = 0; i < kExactBatch; ++i) batch[i] = first + i < end ? terms[first + i] : T{};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < kExactBatch; ++i) {
      if (first + i < end) running.add(batch[i]);
    }
  }
  return running;
}

// Replaces the unproved prefixes at [begin, end) in one walk, so the time is linear however many
// there are. `running` holds the terms before `begin`. In place, all count as unproved.
template <typename T>
TORCHOPS_INLINE void redo_prefixes(PrefixSum<T> running, Line<const T> terms, Line<T> prefixes,
                                   int64_t begin, int64_t end) {
  const bool in_place = terms.first == prefixes.first;
  for (int64_t first = begin; first < end; first += kExactBatch) {
    T batch[kExactBatch];
    bool is_unproved[kExactBatch];
    for (int i = 0; i < kExactBatch; ++i) {
      batch[i] = first + i < end ? terms[first + i] : T{};
      is_unproved[i] =
          first + i < end && (in_place || to_bits(prefixes[first + i]) == kUnprovedPrefix<T>);
    }
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < kExactBatch; ++i) {
      if (first + i >= end) break;
      running.add(batch[i]);
      if (is_unproved[i]) prefixes[first + i] = running.round();
    }
  }
}

template <typename Visitor>
void visit_scan_type(DType type, Visitor&& visitor) {
  is_floating(type) ? visit_float(type, visitor) : visit_bits(type, visitor);
}

}  // namespace torchops
