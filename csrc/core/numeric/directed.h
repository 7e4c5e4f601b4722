// Arithmetic on doubles or floats that reports or directs its rounding. The host derives the
// directed results from round-to-nearest, so it needs no change of rounding mode and gets the
// device's bits.
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

// (a + b) - sum exactly, where sum is a + b rounded to nearest (Knuth's TwoSum). Not finite if
// any step overflows.
template <typename Real>
TORCHOPS_INLINE Real two_sum_error(Real a, Real b, Real sum) {
  const Real b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

template <typename Real>
using SignedBitsOf = std::make_signed_t<BitsOf<Real>>;

// The next value above `value`, which is finite.
template <typename Real>
TORCHOPS_INLINE Real next_up(Real value) {
  const auto bits = bit_cast<SignedBitsOf<Real>>(value + Real{0});
  return bit_cast<Real>(bits + (bits < 0 ? -1 : 1));
}

template <typename Real>
TORCHOPS_INLINE Real add_up(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 8) {
    return __dadd_ru(a, b);
  } else {
    return __fadd_ru(a, b);
  }
#else
  const Real sum = a + b;
  return two_sum_error(a, b, sum) > 0 ? next_up(sum) : sum;
#endif
}

template <typename Real>
TORCHOPS_INLINE Real add_down(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 8) {
    return __dadd_rd(a, b);
  } else {
    return __fadd_rd(a, b);
  }
#else
  return -add_up(-a, -b);
#endif
}

// a + b, with an inexact result moved to its odd neighbour. Rounding that to a format at least two
// bits narrower equals rounding the true value (Boldo and Melquiond).
TORCHOPS_INLINE float add_to_odd(float a, float b) {
  const float below = add_down(a, b);
  return (to_bits(below) & 1) != 0 ? below : add_up(a, b);
}

// value - quotient × count, where quotient is value / count rounded to nearest and count is a
// positive integer of at most Real's precision. It is exact: a multiple of the quotient's last
// place, at most count / 2 of them.
template <typename Real>
TORCHOPS_INLINE Real division_remainder(Real value, Real count, Real quotient) {
  return std::fma(-quotient, count, value);
}

template <typename Real>
TORCHOPS_INLINE Real divide_up(Real value, Real count) {
  const Real quotient = value / count;
  return division_remainder(value, count, quotient) > 0 ? next_up(quotient) : quotient;
}

template <typename Real>
TORCHOPS_INLINE Real divide_down(Real value, Real count) {
  return -divide_up(-value, count);
}

// value / count, rounded as in add_to_odd.
template <typename Real>
TORCHOPS_INLINE Real divide_to_odd(Real value, Real count) {
  const Real quotient = value / count;
  const Real remainder = division_remainder(value, count, quotient);
  const auto bits = bit_cast<SignedBitsOf<Real>>(quotient);
  if ((bits & 1) != 0 || !(std::fabs(remainder) > 0)) return quotient;
  return bit_cast<Real>(bits + ((remainder > 0) == (value > 0) ? 1 : -1));
}

}  // namespace torchops
