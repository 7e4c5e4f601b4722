// The CPU's fast sum of float32 and narrower terms: a BoundedSum whose two ends are both rounded
// upward, since rounding the negated sum up rounds the sum down. A block of terms repays the change
// of rounding mode with two additions a term, where SumLane takes seven.
#pragma once

#include <cfenv>

#include "core/numeric/bounded_sum.h"
#include "cpu/common/lanes.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace torchops::cpu {

// For use inside parallel_for. Arithmetic under it belongs in a TORCHOPS_LANE_KERNEL.
class RoundingUpward {
 public:
#ifdef __x86_64__  // Only the register that parallel_for restores. Reading it first would be slow.
  RoundingUpward() { _mm_setcsr(_MM_MASK_MASK | _MM_EXCEPT_MASK | _MM_ROUND_UP); }
  ~RoundingUpward() { _mm_setcsr(_MM_MASK_MASK | _MM_EXCEPT_MASK | _MM_ROUND_NEAREST); }
#else
  RoundingUpward() { std::fesetround(FE_UPWARD); }
  ~RoundingUpward() { std::fesetround(FE_TONEAREST); }
#endif
  RoundingUpward(const RoundingUpward&) = delete;
  RoundingUpward& operator=(const RoundingUpward&) = delete;
};

// Start from UpwardLane{}; add and merge under RoundingUpward.
struct UpwardLane {
  using Word = double;
  double high, negated_low;

  TORCHOPS_INLINE void add_real(double term) {
    high += term;
    negated_low -= term;
  }

  TORCHOPS_INLINE void merge(const UpwardLane& other) {
    high += other.high;
    negated_low += other.negated_low;
  }

  template <typename T>
  TORCHOPS_INLINE BoundedSum<T> bounded() const {
    return {-negated_low, high};
  }
};

// An unproved result is all ones: a NaN, but not the computed one.
template <typename T>
inline constexpr auto kUnproved = static_cast<BitsOf<T>>(~uint64_t{0});

// results[i] = lane i over `divisor`, rounded to T, or else kUnproved. Returns whether all are
// proved. Not under RoundingUpward.
template <typename T>
bool round_lanes(Lanes<UpwardLane> lanes, int64_t count, int64_t divisor, BitsOf<T>* results);

// The same, one at a time. interval_of(i) is a BoundedSum<T>.
template <typename T, typename IntervalOf>
bool round_intervals(IntervalOf interval_of, int64_t count, int64_t divisor, BitsOf<T>* results) {
  bool all_proved = true;
  for (int64_t i = 0; i < count; ++i) {
    const BoundedSum<T> sum = interval_of(i);
    T result;
    const bool proved = divisor > 1 ? sum.try_round_mean(divisor, result) : sum.try_round(result);
    results[i] = proved ? to_bits(result) : kUnproved<T>;
    all_proved &= proved;
  }
  return all_proved;
}

}  // namespace torchops::cpu
