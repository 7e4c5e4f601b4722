// Arrays of exact sums that keep only the digits in use, and the work on one sum of them.
// Bit positions count up from the quantum of the floating-point type.
#pragma once

#include "core/numeric/slot_result.h"

namespace torchops {

using Int128 = __int128;
using UInt128 = unsigned __int128;

// Sum s is the total of digits[p × sums + s] × 2^(low_bit + p × digit_bits) quanta over the planes
// p. Digits are signed and may exceed their bits, so two arrays of one form add as integers.
struct FixedPoint {
  int64_t* digits;
  int64_t sums;
  int planes, low_bit;
  int digit_bits;  // at most 63

  TORCHOPS_INLINE int64_t& at(int plane, int64_t sum) const { return digits[plane * sums + sum]; }
  TORCHOPS_INLINE int position(int plane) const { return low_bit + plane * digit_bits; }
  TORCHOPS_INLINE uint64_t digit_mask() const { return (uint64_t{1} << digit_bits) - 1; }
};

// One plane of bytes for each of the SpecialTerms: 1 where a sum has such a term. They merge by
// maximum, which every backend of torch.distributed offers. Null if no sum has any.
struct SpecialPlanes {
  static constexpr int kPlanes = 3;
  uint8_t* bytes;
  int64_t sums;

  TORCHOPS_INLINE void set(int64_t sum, uint32_t flag) const { bytes[(flag / 2) * sums + sum] = 1; }

  TORCHOPS_INLINE uint32_t flags(int64_t sum) const {
    if (bytes == nullptr) return 0;
    return bytes[sum] * kPlusInfinity | bytes[sums + sum] * kMinusInfinity |
           bytes[2 * sums + sum] * kNanTerm;
  }
};

// Without a branch, since the signs of data are unpredictable.
template <typename Integer>
TORCHOPS_INLINE Integer negated_if(bool negate, Integer value) {
  const Integer mask = -static_cast<Integer>(negate);
  return (value ^ mask) - mask;
}

// A finite value as significand × 2^position quanta.
struct ScaledInteger {
  uint64_t significand;
  int position;
  bool negative;

  template <typename T>
  TORCHOPS_INLINE static ScaledInteger of(T value) {
    using F = Format<T>;
    const uint64_t magnitude = to_bits(value) & F::kMagnitude;
    const int position = greater(static_cast<int>(magnitude >> F::kFractionBits), 1) - 1;
    return {magnitude - (static_cast<uint64_t>(position) << F::kFractionBits), position,
            (to_bits(value) & F::kSign) != 0};
  }
};

// Copies a sum into another form, which must be able to hold it. Every digit but the last lands in
// [0, 2^digit_bits), and the last has the sign.
TORCHOPS_INLINE void repack_sum(const FixedPoint& from, int64_t source, const FixedPoint& to,
                                int64_t target) {
  Int128 carried = 0;
  int plane = 0;
  for (; from.position(plane) < to.low_bit; ++plane) {
    if (plane < from.planes) carried += from.at(plane, source);
    carried >>= lesser(from.digit_bits, to.low_bit - from.position(plane));
  }
  for (int written = 0; written < to.planes; ++written) {
    // The last digit fits in 64 bits, so whatever lies above those cancels.
    const bool is_last = written == to.planes - 1;
    const int start = to.position(written);
    const int end = start + (is_last ? 64 : to.digit_bits);
    for (; plane < from.planes && from.position(plane) < end; ++plane) {
      const UInt128 shifted = static_cast<UInt128>(from.at(plane, source))
                              << (from.position(plane) - start);
      carried = static_cast<Int128>(static_cast<UInt128>(carried) + shifted);
    }
    to.at(written, target) = static_cast<int64_t>(is_last ? carried : carried & to.digit_mask());
    carried >>= to.digit_bits;
  }
}

struct Repack {
  FixedPoint from, to;

  TORCHOPS_INLINE void operator()(int64_t sum) const { repack_sum(from, sum, to, sum); }
};

// Makes each term a sum of its own, with digits below 2^digit_bits in magnitude.
struct Spread {
  DType dtype;
  const void* terms;
  FixedPoint to;
  SpecialPlanes specials;

  template <typename T>
  TORCHOPS_INLINE void run(int64_t sum) const {
    const T term = static_cast<const T*>(terms)[sum];
    const bool finite = is_finite(term);
    if (!finite) specials.set(sum, special_flag(term));
    const ScaledInteger value = ScaledInteger::of(finite ? term : T{});
    for (int plane = 0; plane < to.planes; ++plane) {
      const int shift = value.position - to.position(plane);
      const uint64_t bits = shift >= 64 || shift <= -64 ? 0
                            : shift >= 0                ? value.significand << shift
                                                        : value.significand >> -shift;
      const auto digit = static_cast<int64_t>(bits & to.digit_mask());
      to.at(plane, sum) = negated_if(value.negative, digit);
    }
  }
};

// total × 2^position quanta. Nearly every sum fits, and then needs no array of limbs.
struct SmallSum {
  // Two numbers of this many bits add without overflow.
  static constexpr int kMaxBits = 125;
  Int128 total;
  int position;

  TORCHOPS_INLINE static int width(UInt128 value) {
    const auto high = static_cast<uint64_t>(value >> 64);
    return high != 0 ? 64 + bit_width(high) : bit_width(static_cast<uint64_t>(value));
  }

  TORCHOPS_INLINE UInt128 magnitude() const { return negated_if(total < 0, total); }

  // Keeps the value and lowers its position; false if it would not fit.
  TORCHOPS_INLINE bool try_lower(int bits) {
    if (width(magnitude()) + bits > kMaxBits) return false;
    total <<= bits;
    position -= bits;
    return true;
  }

  TORCHOPS_INLINE bool try_load(const FixedPoint& from, int64_t sum) {
    total = 0;
    position = from.position(from.planes);
    for (int plane = from.planes - 1; plane >= 0; --plane) {
      if (!try_lower(from.digit_bits)) return false;
      total += from.at(plane, sum);
    }
    return true;
  }

  TORCHOPS_INLINE bool try_add(ScaledInteger term) {
    if (term.significand == 0) return true;
    const Int128 significand = term.significand;
    SmallSum other{negated_if(term.negative, significand), term.position};
    const int gap = position - other.position;
    if (!(gap > 0 ? try_lower(gap) : other.try_lower(-gap))) return false;
    total += other.total;
    return true;
  }

  template <typename T>
  TORCHOPS_INLINE T round(int64_t divisor) const {
    if (total == 0) return T{};
    int shift = 128 - width(magnitude());
    UInt128 bits = magnitude() << shift;
    bool inexact = false;
    if (divisor > 1) {
      // A divisor below 2^63 leaves over 64 bits of quotient; the rest only count as nonzero.
      const UInt128 quotient = bits / static_cast<uint64_t>(divisor);
      inexact = quotient * static_cast<uint64_t>(divisor) != bits;
      bits = quotient << (128 - width(quotient));
      shift += 128 - width(quotient);
    }
    const detail::LeadingBits leading{static_cast<uint64_t>(bits >> 64),
                                      static_cast<uint64_t>(bits), position - shift, inexact};
    return from_bits<T>(leading.round<T>() | (uint64_t{total < 0} * Format<T>::kSign));
  }
};

// Rounds each sum once: onto `self` by a scatter's rules, or else over `divisor`.
struct Round {
  DType dtype;
  FixedPoint from;
  SpecialPlanes specials;
  const void* self;
  int64_t divisor;  // 1 with `self`; 0 for the mean of nothing
  void* out;

  template <typename T>
  TORCHOPS_INLINE void run(int64_t sum) const {
    static_cast<T*>(out)[sum] =
        result(sum, self == nullptr ? T{} : static_cast<const T*>(self)[sum]);
  }

 private:
  template <typename T>
  TORCHOPS_INLINE T result(int64_t sum, T own) const {
    if (divisor == 0) return computed_nan<T>();
    SmallSum small{};
    if (specials.flags(sum) == 0 && small.try_load(from, sum)) {
      if (small.total == 0) return own;
      if (is_finite(own) && small.try_add(ScaledInteger::of(own))) return small.round<T>(divisor);
    }
    ExactSum<T> wide{};
    repack_sum(from, sum, {wide.limbs, 1, ExactSum<T>::kLimbs, 0, kDigitBits}, 0);
    wide.specials = specials.flags(sum);
    if (self == nullptr) return wide.round(divisor);
    return slot_result(wide, own, 1, {.include_self = true, .mean = false});
  }
};

// Spread or Round for one type, as a function of the sum's number.
template <typename Job, typename T>
struct Typed {
  Job job;

  TORCHOPS_INLINE void operator()(int64_t sum) const { job.template run<T>(sum); }
};

}  // namespace torchops
