// Running sums: every prefix of every line is its exact sum, rounded once.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/problem/lines.h"

namespace torchops {

// Integers wrap; the type is not Bool.
struct ScanProblem : Lines {
  void* out = nullptr;  // contiguous; it may be `in` for integers alone

  template <typename T>
  TORCHOPS_INLINE Line<T> output(int64_t o, int64_t k) const {
    return {static_cast<T*>(out) + o * length * inner + k, inner};
  }
};

// Stands in the output for a prefix that an interval did not prove: a NaN, but not the computed
// one.
template <typename T>
inline constexpr auto kUnprovedPrefix = static_cast<BitsOf<T>>(~uint64_t{0});

// Replaces the unproved prefixes at [begin, end) in one walk, so the time is linear however many
// there are. `sum` holds the terms before `begin`.
template <typename T>
TORCHOPS_INLINE void redo_prefixes(ExactSum<T>& sum, Line<const T> terms, Line<T> prefixes,
                                   int64_t begin, int64_t end) {
  for (int64_t position = begin; position < end; ++position) {
    sum.add(terms[position]);
    if (to_bits(prefixes[position]) != kUnprovedPrefix<T>) continue;
    ExactSum<T> copy = sum;
    prefixes[position] = copy.round();
  }
}

template <typename Visitor>
void visit_scan_type(DType type, Visitor&& visitor) {
  is_floating(type) ? visit_float(type, visitor) : visit_bits(type, visitor);
}

}  // namespace torchops
