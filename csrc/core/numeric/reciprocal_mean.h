// The mean of float32 or narrower terms without a division, which short rows cannot afford.
#pragma once

#include "core/numeric/bounded_sum.h"

namespace torchops {

// The proof below holds for counts under this.
inline constexpr int64_t kReciprocalMaxCount = 1 << 28;

// A double that rounds to float32 or narrower as sum / count does. Before its last rounding it is
// within 2^-100 of the quotient, relatively, so it is the quotient if that is a rounding boundary.
// Otherwise: a boundary times the count fits a double, which `sum` misses by a last place or more,
// so the quotient misses the boundary by more than half of one and rounds to its own side of it.
TORCHOPS_INLINE double quotient_to_round(double sum, double count, double reciprocal) {
  const double estimate = sum * reciprocal;
  const double corrected = fma(fma(-estimate, count, sum), reciprocal, estimate);
  return corrected == corrected ? corrected : sum;  // An infinite sum has no remainder.
}

// An interval whose try_round() gives the mean. `reciprocal` is 1 / count rounded to nearest.
template <typename T>
TORCHOPS_INLINE BoundedSum<T> mean_interval(BoundedSum<T> sum, double count, double reciprocal) {
  static_assert(sizeof(T) <= sizeof(float));
  return {quotient_to_round(sum.low, count, reciprocal),
          quotient_to_round(sum.high, count, reciprocal)};
}

}  // namespace torchops
