// The quotient of two exact sums, rounded once.
#pragma once

#include "core/numeric/exact_sum.h"

namespace torchops {
namespace detail {

// The size of a finite ExactSum, shifted until its leading bit is the second of its digits, which
// leaves room to double it.
template <typename Term>
struct Normalized {
  static constexpr int kDigits = ExactSum<Term>::kLimbs;
  uint32_t digits[kDigits];
  int width = 0;  // in bits, before the shift
  bool negative;

  // Consumes `sum`.
  TORCHOPS_INLINE explicit Normalized(ExactSum<Term>& sum) : negative(sum.take_sign() < 0) {
    for (int i = 0; i < kDigits; ++i) {
      if (sum.limbs[i] != 0) width = kDigitBits * i + bit_width(sum.limbs[i]);
    }
    const int shift = kDigitBits * kDigits - 1 - width;
    const auto limb = [&](int i) { return i < 0 ? 0 : static_cast<uint64_t>(sum.limbs[i]); };
    for (int i = 0; i < kDigits; ++i) {
      const int from = i - shift / kDigitBits;
      const uint64_t pair = limb(from) << kDigitBits | limb(from - 1);
      digits[i] = static_cast<uint32_t>(pair >> (kDigitBits - shift % kDigitBits));
    }
  }

  // One step of restoring division: subtracts `divisor` if it fits, and then doubles.
  TORCHOPS_INLINE bool step(const Normalized& divisor) {
    int64_t borrow = 0;
    for (int i = 0; i < kDigits; ++i) {
      borrow = (borrow + digits[i] - divisor.digits[i]) >> kDigitBits;
    }
    const bool fits = borrow == 0;
    int64_t carried = 0;
    for (int i = 0; i < kDigits; ++i) {
      carried += 2 * (int64_t{digits[i]} - (fits ? divisor.digits[i] : 0));
      digits[i] = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
    }
    return fits;
  }
};

}  // namespace detail

// numerator / denominator as the nearest T. Zeros, infinities and NaN
// divide as in IEEE arithmetic. Consumes both sums.
template <typename T, typename Term>
TORCHOPS_OUTLINE T exact_ratio(ExactSum<Term>& numerator, ExactSum<Term>& denominator) {
  if (numerator.specials != 0 || denominator.specials != 0 || denominator.is_zero()) {
    // A finite side counts only by its sign, and must not overflow.
    const auto stand_in = [](ExactSum<Term>& sum) {
      const bool is_special = sum.specials != 0;
      const double value = to_double(sum.round());
      return is_special || value == 0 ? value : value < 0 ? -1.0 : 1.0;
    };
    return round_to<T>(stand_in(numerator) / stand_in(denominator));
  }
  detail::Normalized<Term> remainder(numerator);
  const detail::Normalized<Term> divisor(denominator);
  if (remainder.width == 0) return from_bits<T>(0);

  // The first bit may be zero, and a rounding bit must follow the significand.
  constexpr int kSteps = Format<T>::kFractionBits + 3;
  uint64_t quotient = 0;
  for (int i = 0; i < kSteps; ++i) quotient = 2 * quotient + remainder.step(divisor);
  bool sticky = false;
  for (const uint32_t digit : remainder.digits) sticky = sticky || digit != 0;

  const int lead = 64 - bit_width(quotient);
  const int last_place = remainder.width - divisor.width - (kSteps - 1) - Format<T>::kQuantum;
  const detail::LeadingBits bits{quotient << lead, 0, last_place - lead - 64, sticky};
  return from_bits<T>(bits.round<T>() |
                      (remainder.negative != divisor.negative ? Format<T>::kSign : 0));
}

}  // namespace torchops
