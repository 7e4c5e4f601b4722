// Numbers of about 106 bits, as the unevaluated sum of two doubles (Dekker).
#pragma once

#include "core/numeric/directed.h"

namespace torchops {

struct DoubleDouble {
  // Away from overflow and underflow, bounds the error of each operation below: relative to
  // |a| + |b| for a sum, and to the result otherwise. Each drops or rounds a few terms that are
  // 2^-106 of that size, so this leaves a wide margin.
  static constexpr double kUnit = 0x1p-100;

  double high, low;

  // a + b exactly.
  TORCHOPS_INLINE static DoubleDouble sum_of(double a, double b) {
    const double sum = a + b;
    return {sum, two_sum_error(a, b, sum)};
  }

  // The same in fewer steps, where |small| <= |large|.
  TORCHOPS_INLINE static DoubleDouble ordered_sum_of(double large, double small) {
    const double sum = large + small;
    return {sum, small - (sum - large)};
  }

  TORCHOPS_INLINE DoubleDouble operator+(DoubleDouble other) const {
    const DoubleDouble lead = sum_of(high, other.high);
    return ordered_sum_of(lead.high, lead.low + (low + other.low));
  }

  TORCHOPS_INLINE DoubleDouble operator-(DoubleDouble other) const {
    return *this + DoubleDouble{-other.high, -other.low};
  }

  TORCHOPS_INLINE DoubleDouble operator*(DoubleDouble other) const {
    const double product = high * other.high;
    const double error = fma(high, other.high, -product);
    return ordered_sum_of(product, fma(high, other.low, fma(low, other.high, error)));
  }

  TORCHOPS_INLINE DoubleDouble reciprocal() const {
    const double estimate = 1 / high;
    return ordered_sum_of(estimate, fma(-estimate, low, fma(-estimate, high, 1.0)) * estimate);
  }
};

// `value` is positive.
TORCHOPS_INLINE DoubleDouble square_root(DoubleDouble value) {
  const double root = sqrt(value.high);
  return DoubleDouble::ordered_sum_of(root,
                                      (fma(-root, root, value.high) + value.low) / (2 * root));
}

TORCHOPS_INLINE double square_root(double value) { return sqrt(value); }

TORCHOPS_INLINE double nearest_double(DoubleDouble value) { return value.high + value.low; }

TORCHOPS_INLINE double nearest_double(double value) { return value; }

}  // namespace torchops
