// An exact sum of float32 or narrower terms as one two's complement integer.
//
// An addition touches every digit, where ExactSum's touches two. But no digit is chosen at run
// time, so a GPU keeps them all in registers, and rounding needs no carries and consumes nothing.
// That suits a sum that is rounded again and again.
#pragma once

#include "core/numeric/exact_sum.h"

namespace torchops {

template <typename T>
class DigitSum {
 public:
  DigitSum() = default;

  TORCHOPS_INLINE explicit DigitSum(const ExactSum<T>& sum) : specials_(sum.specials) {
    int64_t carried = 0;
    for (int i = 0; i < kDigits; ++i) {
      carried += sum.limbs[i];
      digits_[i] = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
    }
  }

  TORCHOPS_INLINE void store(ExactSum<T>& sum) const {
    for (int i = 0; i < kDigits - 1; ++i) sum.limbs[i] = digits_[i];
    sum.limbs[kDigits - 1] = static_cast<int32_t>(digits_[kDigits - 1]);
    sum.specials = specials_;
    sum.additions = 0;
  }

  TORCHOPS_INLINE void add(T term) {
    if (!is_finite(term)) {
      specials_ |= special_flag(term);
      return;
    }
    const Digits<T> parts(term);
    const uint32_t sign_fill = parts.high < 0 ? ~0U : 0U;
    uint64_t carried = 0;
    for (int i = 0; i < kDigits; ++i) {
      const int above = i - parts.limb;
      const uint32_t upper = above == 1 ? static_cast<uint32_t>(parts.high) : sign_fill;
      carried += uint64_t{digits_[i]} + (above > 0 ? upper : above == 0 ? parts.low : 0U);
      digits_[i] = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
    }
  }

  TORCHOPS_INLINE void merge(const DigitSum& other) {
    uint64_t carried = 0;
    for (int i = 0; i < kDigits; ++i) {
      carried += uint64_t{digits_[i]} + other.digits_[i];
      digits_[i] = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
    }
    specials_ |= other.specials_;
  }

  TORCHOPS_INLINE T round() const {
    using F = Format<T>;
    if (specials_ == kPlusInfinity) return from_bits<T>(F::kInfinity);
    if (specials_ == kMinusInfinity) return from_bits<T>(F::kInfinity | F::kSign);
    if (specials_ != 0) return computed_nan<T>();

    // The two leading digits of the magnitude hold more than T's significand and a rounding bit.
    const uint32_t flip = static_cast<int32_t>(digits_[kDigits - 1]) < 0 ? ~0U : 0U;
    uint64_t carried = flip & 1;
    uint64_t leading = 0;
    uint32_t previous = 0;
    uint32_t below_previous = 0;
    uint32_t below_leading = 0;
    int top = 0;
    for (int i = 0; i < kDigits; ++i) {
      carried += digits_[i] ^ flip;
      const auto digit = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
      if (digit != 0) {
        leading = uint64_t{digit} << kDigitBits | previous;
        below_leading = below_previous;
        top = i;
      }
      below_previous |= previous;
      previous = digit;
    }
    if (leading == 0) return from_bits<T>(0);
    const int shift = 64 - bit_width(leading);
    const detail::LeadingBits bits{leading << shift, 0, kDigitBits * (top - 3) - shift,
                                   below_leading != 0};
    return from_bits<T>(bits.round<T>() | (flip != 0 ? F::kSign : 0));
  }

 private:
  static constexpr int kDigits = ExactSum<T>::kLimbs;
  uint32_t digits_[kDigits];
  uint32_t specials_;
};

// The same members for float64, whose digits no registers could hold.
struct WideDigitSum {
  ExactSum<double> sum;

  TORCHOPS_INLINE void store(ExactSum<double>& stored) const {
    stored = sum;
    stored.carry();
  }

  TORCHOPS_INLINE void add(double term) { sum.add(term); }
  TORCHOPS_INLINE void merge(const WideDigitSum& other) { sum.merge(other.sum); }
  TORCHOPS_INLINE double round() const { return ExactSum<double>(sum).round(); }
};

// Start from PrefixSum<T>{}, or from an ExactSum<T> in those braces.
template <typename T>
using PrefixSum = std::conditional_t<sizeof(T) < 8, DigitSum<T>, WideDigitSum>;

}  // namespace torchops
