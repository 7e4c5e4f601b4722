// logsumexp, as max + log Σ exp(term - max). The libraries' exp and log differ between devices, so
// these are our own, built from steps that IEEE 754 defines to the bit. Each exp is a fixed-point
// number, so their sum is exact in any order and needs no proof.
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

inline constexpr double kLn2 = 0x1.62e42fefa39efp-1;
inline constexpr double kLn2Rest = 0x1.abc9e3b39803fp-56;
inline constexpr double kLog2E = 0x1.71547652b82fep+0;

// e^x × 2^kScale, for x from -64 to 0. With k the integer nearest to x / ln 2, that is 2^k times a
// polynomial in x - k ln 2. Adding kAnchor rounds to k and leaves it in the low bits.
template <int kScale>
TORCHOPS_INLINE float scaled_exp(float x) {
  constexpr float kAnchor = 0x1.8p23F + kScale;
  const float anchored = fmaf(x, static_cast<float>(kLog2E), kAnchor);
  const float r = fmaf(anchored - kAnchor, static_cast<float>(-kLn2), x);
  // Interpolates (e^r - 1 - r) / r² at Chebyshev's nodes, which leaves e^r within 2^-26.
  float p = fmaf(0x1.6d112cp-10F, r, 0x1.120b9p-7F);
  p = fmaf(fmaf(fmaf(p, r, 0x1.55551ap-5F), r, 0x1.5554dcp-3F), r, 0.5F);
  p = fmaf(fmaf(p, r, 1.0F), r, 1.0F);
  return bit_cast<float>(to_bits(p) + (to_bits(anchored) << Format<float>::kFractionBits));
}

// Taylor's series for e^r, from the term of kPower on and over r^kPower. The rest is below 2^-57.
template <int kPower = 0, int64_t kFactorial = 1>
TORCHOPS_INLINE double exp_series(double r) {
  constexpr double kCoefficient = 1.0 / static_cast<double>(kFactorial);
  if constexpr (kPower == 13) {
    return kCoefficient;
  } else {
    return fma(exp_series<kPower + 1, (kPower + 1) * kFactorial>(r), r, kCoefficient);
  }
}

template <int kScale>
TORCHOPS_INLINE double scaled_exp(double x) {
  constexpr double kAnchor = 0x1.8p52 + kScale;
  const double anchored = fma(x, kLog2E, kAnchor);
  const double k = anchored - kAnchor;
  const double p = exp_series(fma(k, -kLn2Rest, fma(k, -kLn2, x)));
  return bit_cast<double>(to_bits(p) + (to_bits(anchored) << Format<double>::kFractionBits));
}

// atanh(s) / s in powers of s², from the term of kPower on. For |s| < 0.172 the rest is below
// 2^-60.
template <int kPower = 0>
TORCHOPS_INLINE double atanh_series(double square) {
  constexpr double kCoefficient = 1.0 / (2 * kPower + 1);
  if constexpr (kPower == 10) {
    return kCoefficient;
  } else {
    return fma(atanh_series<kPower + 1>(square), square, kCoefficient);
  }
}

// For a finite x >= 1. With x = 2^k f and f within a factor √2 of 1, log f = 2 atanh((f-1) /
// (f+1)).
TORCHOPS_INLINE double portable_log(double x) {
  constexpr int kShift = Format<double>::kFractionBits;
  const uint64_t k = (to_bits(x) - to_bits(0x1.6a09e667f3bcdp-1)) >> kShift;
  const auto f = bit_cast<double>(to_bits(x) - (k << kShift));
  const double s = (f - 1) / (f + 1);
  const auto power = static_cast<double>(static_cast<int>(k));
  return fma(power, kLn2, fma(power, kLn2Rest, 2 * s * atanh_series(s * s)));
}

// The 128 bits of an ExpSum hold this many terms.
inline constexpr int64_t kMaxExpSumTerms = int64_t{1} << 43;

// Σ exp(term - shift), where `shift` is the largest term, in units of kUnit. Wide is double
// for float64 terms, else float. Start from ExpSum<Wide>{} and set the shift.
template <typename Wide>
struct ExpSum {
  using Word = uint64_t;
  static constexpr bool kIsDouble = std::is_same_v<Wide, double>;
  static constexpr double kUnit = kIsDouble ? 0x1p-84 : 0x1p-52;
  // This many results of units() add up in one word.
  static constexpr int kTermsPerWord = 1 << 11;

  uint64_t high, low, shift_bits;

  TORCHOPS_INLINE void set_shift(Wide largest) { shift_bits = to_bits(largest); }

  TORCHOPS_INLINE ExpSum emptied() const { return {0, 0, shift_bits}; }

  // A float's exp, rounded to the nearest unit.
  TORCHOPS_INLINE uint64_t units(float term) const {
#ifdef __CUDA_ARCH__
    return __float2ull_rn(shifted_exp(term));
#else
    return to_bits(double{shifted_exp(term)} + 0x1p52) - to_bits(0x1p52);  // the same, in vectors
#endif
  }

  TORCHOPS_INLINE void add(Wide term) {
    if constexpr (kIsDouble) {  // in two steps, each rounded by adding an anchor
      const double value = shifted_exp(term);
      const double anchored = value + 0x1p52;
      const uint64_t coarse = to_bits(anchored) - to_bits(0x1p52);
      const uint64_t fine =
          to_bits((value - (anchored - 0x1p52)) * 0x1p32 + 0x1.8p52) - to_bits(0x1.8p52);
      const uint64_t borrow = (coarse << 32) == 0 ? fine >> 63 : 0;
      add_units((coarse << 32) + fine, (coarse >> 32) - borrow);
    } else {
      add_units(units(term));
    }
  }

  TORCHOPS_INLINE void add_units(uint64_t low_word, uint64_t high_word = 0) {
    low += low_word;
    high += high_word + (low < low_word ? 1 : 0);
  }

  TORCHOPS_INLINE void merge(const ExpSum& other) { add_units(other.low, other.high); }

  // The largest term adds exactly 1 to the sum. If it is NaN or infinite, it is the result.
  TORCHOPS_INLINE double result() const {
    const Wide largest = from_bits<Wide>(shift_bits);
    if (!is_finite(largest)) return largest;
    const double total = fma(static_cast<double>(high), 0x1p64, static_cast<double>(low));
    return largest + portable_log(total * kUnit);
  }

 private:
  // Times 2^52. Below the floor, it would round to no units anyway.
  TORCHOPS_INLINE Wide shifted_exp(Wide term) const {
    constexpr Wide kFloor = -64;
    const Wide distance = term - from_bits<Wide>(shift_bits);
#ifdef __CUDA_ARCH__
    return scaled_exp<52>(fmax(distance, kFloor));
#else
    return scaled_exp<52>(distance > kFloor ? distance : kFloor);
#endif
  }
};

}  // namespace torchops
