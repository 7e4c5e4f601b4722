// Double arithmetic that reports or directs its rounding. The host derives the directed results
// from round-to-nearest, so it needs no change of rounding mode and gets the device's bits.
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

// (a + b) - sum exactly, where sum is a + b rounded to nearest (Knuth's TwoSum). Not finite if
// any step overflows.
TORCHOPS_INLINE double two_sum_error(double a, double b, double sum) {
  const double b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

// The next double above `value`, which is finite.
TORCHOPS_INLINE double next_up(double value) {
  const auto bits = bit_cast<int64_t>(value + 0.0);
  return bit_cast<double>(bits + (bits < 0 ? -1 : 1));
}

TORCHOPS_INLINE double add_up(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dadd_ru(a, b);
#else
  const double sum = a + b;
  return two_sum_error(a, b, sum) > 0 ? next_up(sum) : sum;
#endif
}

TORCHOPS_INLINE double add_down(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dadd_rd(a, b);
#else
  return -add_up(-a, -b);
#endif
}

// value - quotient × count, where quotient is value / count rounded to nearest and count is an
// integer in [1, 2^53]. It is exact: a multiple of the quotient's last place, at most count / 2
// of them.
TORCHOPS_INLINE double division_remainder(double value, double count, double quotient) {
  return fma(-quotient, count, value);
}

TORCHOPS_INLINE double divide_up(double value, double count) {
  const double quotient = value / count;
  return division_remainder(value, count, quotient) > 0 ? next_up(quotient) : quotient;
}

TORCHOPS_INLINE double divide_down(double value, double count) { return -divide_up(-value, count); }

// value / count, with an inexact result moved to its odd neighbour. Rounding that to a format at
// least two bits narrower equals rounding the true quotient (Boldo and Melquiond).
TORCHOPS_INLINE double divide_to_odd(double value, double count) {
  const double quotient = value / count;
  const double remainder = division_remainder(value, count, quotient);
  const auto bits = bit_cast<int64_t>(quotient);
  if ((bits & 1) != 0 || !(fabs(remainder) > 0)) return quotient;
  return bit_cast<double>(bits + ((remainder > 0) == (value > 0) ? 1 : -1));
}

}  // namespace torchops
