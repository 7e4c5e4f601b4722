// The variance, standard deviation or Euclidean norm that is always exact: fixed-point sums of the
// terms and of their squares, and integer arithmetic from there to the one rounding.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/numeric/moments.h"

// Unrolling the next loop would only slow the compiler.
#ifdef __CUDA_ARCH__
#define TORCHOPS_ROLLED _Pragma("unroll 1")
#else
#define TORCHOPS_ROLLED
#endif

namespace torchops {
namespace detail {

// A positive number, as its leading words (lowest first) × 2^exponent. `sticky` says that something
// nonzero lies below them. They start with at least 289 bits, so that a count of 63 bits and a
// significand of 53 can be divided out and leave the 128 that a root needs.
struct LeadingWords {
  static constexpr int kWords = 5;
  uint64_t words[kWords];
  int exponent;
  bool sticky;

  TORCHOPS_OUTLINE void divide(uint64_t divisor) {
    uint64_t remainder = 0;
    for (int i = kWords; i-- > 0;) {
      const auto quotient =
          static_cast<uint64_t>(((__uint128_t{remainder} << 64) | words[i]) / divisor);
      remainder = words[i] - quotient * divisor;
      words[i] = quotient;
    }
    sticky = sticky || remainder != 0;
  }

  // The bits of the T nearest to the number, or to its root.
  template <typename T>
  TORCHOPS_INLINE uint64_t round(bool root) const {
    int top = kWords - 1;
    while (words[top] == 0) --top;
    const int shift = 64 - bit_width(words[top]);
    __uint128_t leading = ((__uint128_t{words[top]} << 64) | words[top - 1]) << shift;
    if (shift > 0) leading |= words[top - 2] >> (64 - shift);
    int place = exponent + 64 * (top - 1) - shift;
    bool inexact = sticky || (words[top - 2] << shift) != 0;
    for (int i = 0; i < top - 2; ++i) inexact = inexact || words[i] != 0;
    if (root) {
      const int odd = place & 1;
      inexact = inexact || (leading & odd) != 0;
      leading >>= odd;
      const uint64_t whole = floor_of_root(leading);
      inexact = inexact || __uint128_t{whole} * whole != leading;
      leading = __uint128_t{whole} << 64;
      place = (place + odd) / 2 - 64;
    }
    const LeadingBits bits{static_cast<uint64_t>(leading >> 64), static_cast<uint64_t>(leading),
                           place - Format<T>::kQuantum, inexact};
    return bits.round<T>();
  }

  // `square` is at least 2^126. The estimate is off by under 2^13, and a Newton step from it by
  // under 1, which leaves a few steps to count.
  TORCHOPS_INLINE static uint64_t floor_of_root(__uint128_t square) {
    const double estimate = sqrt(static_cast<double>(static_cast<uint64_t>(square >> 64))) * 0x1p32;
    uint64_t root = estimate < 0x1p64 ? static_cast<uint64_t>(estimate) : UINT64_MAX;
    const auto excess = static_cast<__int128_t>(square - __uint128_t{root} * root);
    const double step = static_cast<double>(static_cast<int64_t>(excess >> 17)) * 0x1p16 / estimate;
    root += static_cast<uint64_t>(static_cast<int64_t>(step) - 2);
    while (root != UINT64_MAX && __uint128_t{root + 1} * (root + 1) <= square) ++root;
    return root;
  }
};

}  // namespace detail

// Limbs work as ExactSum's do. The first kSumLimbs count quanta, and the others squared quanta.
// Start from ExactMoments<T>{}.
template <typename T>
struct ExactMoments {
  static constexpr int kSumLimbs = ExactSum<T>::kLimbs;
  static constexpr int kSquareLimbs = 2 * kSumLimbs;  // enough for the square of the sum
  static constexpr int kLimbs = kSumLimbs + kSquareLimbs;

  int64_t limbs[kLimbs];
  uint32_t specials;
  uint32_t additions;

  // Calls add(limb, digit) for what a finite term adds. |digit| < 2^32.
  template <typename Add>
  TORCHOPS_INLINE static void for_each_digit(T term, Add add) {
    using F = Format<T>;
    const uint64_t magnitude = to_bits(term) & F::kMagnitude;
    const int position = greater(static_cast<int>(magnitude >> F::kFractionBits), 1) - 1;
    const uint64_t significand = magnitude - (static_cast<uint64_t>(position) << F::kFractionBits);
    const int64_t sign = magnitude == to_bits(term) ? 1 : -1;
    constexpr int kPrecision = F::kFractionBits + 1;
    spread<kPrecision>(significand, position, [&](int i, int64_t digit) { add(i, sign * digit); });
    spread<2 * kPrecision>(__uint128_t{significand} * significand,
                           2 * position + kSumLimbs * kDigitBits, add);
  }

  TORCHOPS_INLINE void add(T term) {
    if (!is_finite(term)) {
      specials |= special_flag(term);
      return;
    }
    for_each_digit(term, [&](int limb, int64_t digit) { limbs[limb] += digit; });
    if (++additions >= ExactSum<T>::kAdditionsPerCarry) carry();
  }

  TORCHOPS_INLINE void merge(const ExactMoments& other) {
    for (int i = 0; i < kLimbs; ++i) limbs[i] += other.limbs[i];
    specials |= other.specials;
    carry();
  }

  TORCHOPS_INLINE void carry() {
    carry_along(limbs, kSumLimbs);
    carry_along(limbs + kSumLimbs, kSquareLimbs);
    additions = 0;
  }

  // Consumes the sums.
  TORCHOPS_OUTLINE T round(SpreadRule rule) {
    const T infinity = from_bits<T>(Format<T>::kInfinity);
    if (specials != 0) {
      return rule.centred || (specials & kNanTerm) != 0 ? computed_nan<T>() : infinity;
    }
    if (rule.centred) {
      carry();
      centre(static_cast<uint64_t>(rule.count));
    }
    // Few of the limbs are in use, and a GPU takes each carry in turn.
    int64_t* squares = limbs + kSumLimbs;
    int bottom = kSquareLimbs;
    int top = -1;
    for (int i = 0; i < kSquareLimbs; ++i) {
      bottom = squares[i] != 0 ? lesser(bottom, i) : bottom;
      top = squares[i] != 0 ? i : top;
    }
    if (top >= 0) {  // No limb is negative, so the carries end in the next.
      top = lesser(top + 1, kSquareLimbs - 1);
      carry_along(squares + bottom, top + 1 - bottom);
      if (squares[top] == 0) --top;
    }
    if (rule.degrees == 0) return top < 0 ? computed_nan<T>() : infinity;
    if (top < 0) return from_bits<T>(0);

    const int first = top + 1 - 2 * detail::LeadingWords::kWords;
    const auto digit = [&](int i) { return i < 0 ? 0 : static_cast<uint64_t>(squares[i]); };
    detail::LeadingWords leading{{}, kDigitBits * first + 2 * Format<T>::kQuantum, false};
    for (int i = 0; i < detail::LeadingWords::kWords; ++i) {
      leading.words[i] = (digit(first + 2 * i + 1) << kDigitBits) | digit(first + 2 * i);
    }
    TORCHOPS_ROLLED
    for (int i = bottom; i < first; ++i) leading.sticky = leading.sticky || squares[i] != 0;
    if (rule.centred) {
      using D = Format<double>;
      const uint64_t degrees = to_bits(rule.degrees);
      leading.divide(static_cast<uint64_t>(rule.count));
      leading.divide((degrees & D::kFraction) | (D::kFraction + 1));
      leading.exponent -= static_cast<int>(degrees >> D::kFractionBits) + D::kQuantum - 1;
    }
    return from_bits<T>(leading.round<T>(rule.root));
  }

 private:
  // The digits of value × 2^position, where `value` has at most kBits.
  template <int kBits, typename Add>
  TORCHOPS_INLINE static void spread(__uint128_t value, int position, Add add) {
    const int limb = position / kDigitBits;
    const int shift = position % kDigitBits;
    add(limb, static_cast<uint32_t>(value) << shift);
    value >>= kDigitBits - shift;
    for (int i = 1; i <= ceil_div(kBits - 1, kDigitBits); ++i, value >>= kDigitBits) {
      add(limb + i, static_cast<uint32_t>(value));
    }
  }

  // Leaves every limb but the last in [0, 2^32); the last has the sign.
  TORCHOPS_OUTLINE static void carry_along(int64_t* digits, int count) {
    int64_t carried = 0;
    for (int i = 0; i < count - 1; ++i) {
      carried += digits[i];
      digits[i] = static_cast<uint32_t>(carried);
      carried >>= kDigitBits;
    }
    digits[count - 1] += carried;
  }

  // Turns Σx² into count × Σx² - (Σx)², which is count times the squares about the mean.
  TORCHOPS_INLINE void centre(uint64_t count) {
    int64_t* squares = limbs + kSumLimbs;
    if (limbs[kSumLimbs - 1] < 0) {
      TORCHOPS_ROLLED
      for (int i = 0; i < kSumLimbs; ++i) limbs[i] = -limbs[i];
      carry_along(limbs, kSumLimbs);
    }
    __uint128_t carried = 0;
    TORCHOPS_ROLLED
    for (int i = 0; i < kSquareLimbs; ++i, carried >>= kDigitBits) {
      carried += __uint128_t{count} * static_cast<uint64_t>(squares[i]);
      squares[i] = static_cast<uint32_t>(carried);
    }
    TORCHOPS_ROLLED
    for (int i = 0; i < kSumLimbs; ++i) {
      if (limbs[i] == 0) continue;
      TORCHOPS_ROLLED
      for (int j = 0; j < kSumLimbs; ++j) {
        const uint64_t product = static_cast<uint64_t>(limbs[i]) * static_cast<uint64_t>(limbs[j]);
        squares[i + j] -= static_cast<uint32_t>(product);
        squares[i + j + 1] -= static_cast<int64_t>(product >> kDigitBits);
      }
    }
    carry_along(squares, kSquareLimbs);
  }
};

}  // namespace torchops
