// The sum that is always exact: a fixed-point integer over the type's whole range (Kulisch).
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

inline constexpr int kDigitBits = 32;

// Terms that fixed point cannot hold. They combine by `or`.
enum SpecialTerms : uint8_t { kPlusInfinity = 1, kMinusInfinity = 2, kNanTerm = 4 };

template <typename T>
TORCHOPS_INLINE uint32_t special_flag(T term) {
  if (is_nan(term)) return kNanTerm;
  return (to_bits(term) & Format<T>::kSign) != 0 ? kMinusInfinity : kPlusInfinity;
}

// A finite term as (low + high × 2^32) × 2^(32 × limb) quanta.
template <typename T>
struct Digits {
  using High = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  int limb;
  uint32_t low;
  High high;

  TORCHOPS_INLINE explicit Digits(T term) {
    using F = Format<T>;
    const auto bits = to_bits(term);
    const auto magnitude = static_cast<High>(bits & F::kMagnitude);
    // Subnormals share the lowest normal exponent's position and have no leading one.
    const int position = greater(static_cast<int>(magnitude >> F::kFractionBits), 1) - 1;
    const High unsigned_significand = magnitude - (High{position} << F::kFractionBits);
    const int64_t significand =
        (bits & F::kSign) != 0 ? -unsigned_significand : unsigned_significand;
    const int shift = position & (kDigitBits - 1);
    limb = position >> 5;
    low = static_cast<uint32_t>(significand) << shift;
    high = static_cast<High>(sizeof(T) == 8 ? significand >> (kDigitBits - shift)
                                            : (significand << shift) >> kDigitBits);
  }
};

namespace detail {

// The leading 128 bits of a positive number, (high × 2^64 + low) × 2^exponent quanta, with the
// top bit of `high` set. `sticky` says that something nonzero lies below them.
struct LeadingBits {
  uint64_t high, low;
  int exponent;
  bool sticky;

  // Restoring division, until `high` holds 64 bits of the quotient. count < 2^63 needs at most
  // 127 steps, so the bits below the 128 can only matter as `sticky`.
  TORCHOPS_INLINE void divide(uint64_t count) {
    uint64_t quotient = 0;
    uint64_t remainder = 0;
    exponent += 64;
    while ((quotient >> 63) == 0) {
      remainder = (remainder << 1) | (high >> 63);
      high = (high << 1) | (low >> 63);
      low <<= 1;
      const bool fits = remainder >= count;
      if (fits) remainder -= count;
      quotient = (quotient << 1) | static_cast<uint64_t>(fits);
      --exponent;
    }
    sticky = sticky || (remainder | high | low) != 0;
    high = quotient;
    low = 0;
  }

  // The bits of the nearest T, ties to even.
  template <typename T>
  TORCHOPS_INLINE uint64_t round() const {
    using F = Format<T>;
    const int last_place = greater(exponent + 127 - F::kFractionBits, 0);
    if (last_place >= F::kRangeBits - F::kFractionBits) return F::kInfinity;
    const int dropped = last_place - (exponent + 64);
    if (dropped > 64) return 0;
    const uint64_t kept = dropped == 64 ? 0 : high >> dropped;
    const uint64_t rest = (high << (64 - dropped)) | static_cast<uint64_t>(sticky || low != 0);
    constexpr uint64_t kHalf = uint64_t{1} << 63;
    const bool up = rest > kHalf || (rest == kHalf && (kept & 1) != 0);
    // The leading one, and a carry out of the significand, each raise the exponent field.
    return (static_cast<uint64_t>(last_place) << F::kFractionBits) + kept +
           static_cast<uint64_t>(up);
  }
};

}  // namespace detail

// limbs[i] counts units of 2^(32 × i) quanta. Limbs are signed and wider than a digit, so they
// add without carries and merge with plain integer additions. Start from ExactSum<T>{}.
template <typename T>
struct ExactSum {
  // 64 bits of headroom: no count of terms overflows.
  static constexpr int kLimbs = static_cast<int>(ceil_div(Format<T>::kRangeBits + 64, kDigitBits));
  // Each addition moves a limb by less than 2^32, so two sums of this many still merge.
  static constexpr uint32_t kAdditionsPerCarry = 1U << 29;

  int64_t limbs[kLimbs];
  uint32_t specials;
  uint32_t additions;

  TORCHOPS_INLINE void add(T term) {
    if (!is_finite(term)) {
      specials |= special_flag(term);
      return;
    }
    const Digits<T> digits(term);
    limbs[digits.limb] += digits.low;
    if constexpr (sizeof(T) == 8) {
      limbs[digits.limb + 1] += static_cast<uint32_t>(digits.high);
      limbs[digits.limb + 2] += digits.high >> kDigitBits;
    } else {
      limbs[digits.limb + 1] += digits.high;
    }
    if (++additions >= kAdditionsPerCarry) carry();
  }

  TORCHOPS_INLINE void merge(const ExactSum& other) {
    for (int i = 0; i < kLimbs; ++i) limbs[i] += other.limbs[i];
    specials |= other.specials;
    additions += other.additions + 1;
    if (additions >= kAdditionsPerCarry) carry();
  }

  // Leaves every limb but the last in [0, 2^32); the last has the sign.
  TORCHOPS_OUTLINE void carry() {
    int64_t carried = 0;
    for (int i = 0; i < kLimbs - 1; ++i) {
      carried += limbs[i];
      limbs[i] = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
    }
    limbs[kLimbs - 1] += carried;
    additions = 0;
  }

  // Returns 1 or -1, and leaves the digits of the magnitude.
  TORCHOPS_INLINE int take_sign() {
    carry();
    if (limbs[kLimbs - 1] >= 0) return 1;
    for (int64_t& limb : limbs) limb = -limb;
    carry();
    return -1;
  }

  TORCHOPS_INLINE bool is_zero() {
    carry();
    return specials == 0 && top_limb() < 0;
  }

  // The sum over `count`, which is positive, rounded once. Consumes the sum.
  TORCHOPS_OUTLINE T round(int64_t count = 1) {
    using F = Format<T>;
    if (specials == kPlusInfinity) return from_bits<T>(F::kInfinity);
    if (specials == kMinusInfinity) return from_bits<T>(F::kInfinity | F::kSign);
    if (specials != 0) return computed_nan<T>();
    const bool negative = take_sign() < 0;
    const int top = top_limb();
    if (top < 0) return from_bits<T>(0);
    detail::LeadingBits leading = leading_bits(top);
    if (count > 1) leading.divide(static_cast<uint64_t>(count));
    return from_bits<T>(leading.round<T>() | (negative ? F::kSign : 0));
  }

 private:
  TORCHOPS_INLINE int top_limb() const {
    int top = kLimbs - 1;
    while (top >= 0 && limbs[top] == 0) --top;
    return top;
  }

  TORCHOPS_INLINE uint64_t digit(int i) const {
    return i < 0 ? 0 : static_cast<uint64_t>(limbs[i]);
  }

  TORCHOPS_INLINE detail::LeadingBits leading_bits(int top) const {
    const int shift = kDigitBits - bit_width(digit(top));
    const auto two_digits = [&](int i) {
      return (((digit(i) << kDigitBits) | digit(i - 1)) << shift) |
             (digit(i - 2) >> (kDigitBits - shift));
    };
    bool sticky = static_cast<uint32_t>(digit(top - 4) << shift) != 0;
    for (int i = 0; i < top - 4; ++i) sticky = sticky || limbs[i] != 0;
    return {two_digits(top), two_digits(top - 2), kDigitBits * (top - 3) - shift, sticky};
  }
};

}  // namespace torchops
