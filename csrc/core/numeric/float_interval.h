// BoundedSum's proof in float32 alone, for GPUs that have few float64 units.
//
// The exact sum lies between upper + lead + low and upper + lead + high. Terms go to `lead`, and
// the interval encloses its rounding errors, which TwoSum gives exactly. Overflow, NaN and the
// infinities make the interval non-finite, which fails every proof.
#pragma once

#include "core/numeric/bounded_sum.h"

namespace torchops {

// Counts up to here are exact as floats.
inline constexpr int64_t kMaxFloatCount = int64_t{1} << 24;

// T is float32 or narrower. Start from FloatInterval<T>{}.
template <typename T>
struct alignas(8) FloatInterval {
  // Only carry() and merge() fill `upper`, so it costs a loop without them no register.
  float upper, lead, low, high;

  TORCHOPS_INLINE void add_real(float term) {
    const float sum = lead + term;
    const float error = two_sum_error(lead, term, sum);
    lead = sum;
    low = add_down(low, error);
    high = add_up(high, error);
  }

  TORCHOPS_INLINE void add(T term) { add_real(to_float(term)); }

  // Adds word × 2^exponent, which is a multiple of float32's quantum.
  template <typename Word>
  TORCHOPS_INLINE void add_scaled(Word word, int exponent) {
    using F = Format<float>;
    constexpr int kPieceBits = 22;
    constexpr int kPieces = ceil_div(8 * sizeof(Word), kPieceBits);
    if (exponent > F::kBias) {
      if (word != 0) add_real(INFINITY);
      return;
    }
    if (exponent < F::kQuantum) {
      word >>= lesser<int>(F::kQuantum - exponent, 8 * sizeof(Word) - 1);
      exponent = F::kQuantum;
    }
    const auto scale =
        from_bits<float>(exponent > -F::kBias ? (exponent + F::kBias) << F::kFractionBits
                                              : 1 << (exponent - F::kQuantum));
    // From the signed top piece down. A piece fits a float, so each product is exact or infinite.
    for (int i = kPieces - 1; i >= 0; --i) {
      const auto bits = static_cast<int32_t>(word >> (i * kPieceBits));
      const int32_t piece = i == kPieces - 1 ? bits : bits & ((1 << kPieceBits) - 1);
      const auto weight = static_cast<float>(int64_t{1} << (i * kPieceBits));
      add_real(static_cast<float>(piece) * weight * scale);
    }
  }

  // The errors grow with `lead`, and the interval widens with the errors. Calling this every few
  // dozen terms keeps both small, so that a long sum is proved about as often as with doubles.
  TORCHOPS_INLINE void carry() {
    move_high_to_lead();
    move_lead_to_upper();
  }

  TORCHOPS_INLINE void merge(const FloatInterval& other) {
    const float sum = upper + other.upper;
    add_real(two_sum_error(upper, other.upper, sum));
    upper = sum;
    add_real(other.lead);
    low = add_down(low, other.low);
    high = add_up(high, other.high);
    move_lead_to_upper();
  }

  TORCHOPS_INLINE bool is_proved_zero() const {
    const FloatInterval sum = without_upper();
    return sum.low == sum.high && sum.lead + sum.high == 0;
  }

  TORCHOPS_INLINE bool try_round(T& result) const { return without_upper().try_round_ends(result); }

  // The mean is quotient + (remainder + errors) / count; the second term is bounded both ways.
  TORCHOPS_INLINE bool try_round_mean(int64_t count, T& result) const {
    FloatInterval sum = without_upper();
    sum.move_high_to_lead();
    if (count > kMaxFloatCount) return sum.try_round_long_mean(count, result);
    const auto divisor = static_cast<float>(count);
    const float quotient = sum.lead / divisor;
    const float remainder = division_remainder(sum.lead, divisor, quotient);
    const FloatInterval mean{0, quotient, divide_down(add_down(remainder, sum.low), divisor),
                             divide_up(add_up(remainder, sum.high), divisor)};
    return mean.try_round_ends(result);
  }

 private:
  TORCHOPS_INLINE void move_high_to_lead() {
    const float moved = high;
    low = add_down(low, -moved);
    high = 0;
    add_real(moved);
  }

  TORCHOPS_INLINE void move_lead_to_upper() {
    const float sum = upper + lead;
    lead = two_sum_error(upper, lead, sum);
    upper = sum;
  }

  TORCHOPS_INLINE FloatInterval without_upper() const {
    FloatInterval sum{0, lead, low, high};
    if (upper != 0) sum.add_real(upper);
    return sum;
  }

  // Of a sum without `upper`. An end that adds to zero is exactly zero, and comes out as +0.
  TORCHOPS_INLINE bool try_round_ends(T& result) const {
    const auto end = [&](float error) {
      if constexpr (sizeof(T) == sizeof(float)) {
        return lead + error;
      } else {
        return round_number_to<T>(add_to_odd(lead, error));
      }
    };
    result = end(high);
    return is_finite(high - low) && to_bits(end(low)) == to_bits(result);
  }

  // So many terms repay a few steps in float64.
  TORCHOPS_INLINE bool try_round_long_mean(int64_t count, T& result) const {
    const uint64_t bits = long_mean_bits(lead, low, high, count);
    result = from_bits<T>(bits);
    return bits != UINT64_MAX;
  }

  TORCHOPS_OUTLINE static uint64_t long_mean_bits(float lead, float low, float high,
                                                  int64_t count) {
    const BoundedSum<T> sum{add_down<double>(lead, low), add_up<double>(lead, high)};
    T result{};
    return is_finite(high - low) && sum.try_round_mean(count, result) ? to_bits(result)
                                                                      : UINT64_MAX;
  }
};

// The interval of the code that is being compiled. Both have one size, so that the host can plan
// scratch without knowing which one the device takes.
template <typename T>
using FastSum =
    std::conditional_t<kAvoidsFloat64 && sizeof(T) < 8, FloatInterval<T>, BoundedSum<T>>;

static_assert(sizeof(FloatInterval<float>) == sizeof(BoundedSum<float>));

}  // namespace torchops
