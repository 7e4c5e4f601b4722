// Running sums: every prefix of every line is its exact sum, rounded once.
#pragma once

#include "core/numeric/digit_sum.h"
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

// The exact walks read this many terms before they add any, so that a GPU waits for memory once.
inline constexpr int kExactBatch = 4;

// Adds the terms at [begin, end), and makes the carries.
template <typename T>
TORCHOPS_INLINE void add_terms(ExactSum<T>& sum, Line<const T> terms, int64_t begin, int64_t end) {
  auto running = digit_sum_of(sum);
  for (int64_t first = begin; first < end; first += kExactBatch) {
    T batch[kExactBatch];
    for (int i = 0; i < kExactBatch; ++i) batch[i] = first + i < end ? terms[first + i] : T{};
    for (const T term : batch) running.add(term);
  }
  running.store(sum);
}

// Replaces the unproved prefixes at [begin, end) in one walk, so the time is linear however many
// there are. `before` holds the terms before `begin`.
template <typename T>
TORCHOPS_INLINE void redo_prefixes(const ExactSum<T>& before, Line<const T> terms, Line<T> prefixes,
                                   int64_t begin, int64_t end) {
  auto running = digit_sum_of(before);
  for (int64_t first = begin; first < end; first += kExactBatch) {
    T batch[kExactBatch];
    bool is_unproved[kExactBatch];
    for (int i = 0; i < kExactBatch; ++i) {
      batch[i] = first + i < end ? terms[first + i] : T{};
      is_unproved[i] = first + i < end && to_bits(prefixes[first + i]) == kUnprovedPrefix<T>;
    }
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < kExactBatch; ++i) {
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
