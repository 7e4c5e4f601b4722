// The fast sum: an interval that encloses the exact sum, kept with directed rounding.
//
// Rounding is monotonic, so if both ends of the interval round to one value, the exact sum rounds
// to it too. An addition that loses nothing does not widen the interval, which proves ties and
// cancellation as well. When a try_ function fails, the caller redoes that output with ExactSum.
#pragma once

#include "core/numeric/directed.h"

namespace torchops {

// Counts up to here are exact as doubles.
inline constexpr int64_t kMaxBoundedCount = int64_t{1} << 53;

// For float32 and narrower. Their sums cannot overflow a double, so NaN and the infinities
// follow from IEEE arithmetic. Start from BoundedSum<T>{}.
template <typename T>
struct BoundedSum {
  double low, high;

  TORCHOPS_INLINE void add_real(double term) {
    low = add_down(low, term);
    high = add_up(high, term);
  }

  TORCHOPS_INLINE void add(T term) { add_real(to_double(term)); }

#ifdef __CUDACC__
  // Adds word × 2^exponent. That power of two is a normal double.
  template <typename Word>
  __device__ __forceinline__ void add_scaled(Word word, int exponent) {
    const auto scale = from_bits<double>(static_cast<uint64_t>(1023 + exponent) << 52);
    constexpr bool kFits = sizeof(Word) < sizeof(double);
    low = __fma_rd(kFits ? word : __ll2double_rd(word), scale, low);
    high = __fma_ru(kFits ? word : __ll2double_ru(word), scale, high);
  }
#endif

  TORCHOPS_INLINE void merge(const BoundedSum& other) {
    low = add_down(low, other.low);
    high = add_up(high, other.high);
  }

  TORCHOPS_INLINE bool is_proved_zero() const { return low == 0 && high == 0; }

  // The result comes from `high`, since rounding down makes a cancelled `low` -0.
  TORCHOPS_INLINE bool try_round(T& result) const {
    result = round_to<T>(high);
    return !(low < high) || to_bits(round_number_to<T>(low)) == to_bits(result);
  }

  TORCHOPS_INLINE bool try_round_mean(int64_t count, T& result) const {
    const auto divisor = static_cast<double>(count);
    result = round_to<T>(divide_to_odd(high, divisor));
    if (count > kMaxBoundedCount) return false;
    return !(low < high) ||
           to_bits(round_number_to<T>(divide_to_odd(low, divisor))) == to_bits(result);
  }
};

// For float64 the interval encloses the rounding errors of a leading sum. Overflow, NaN and the
// infinities make it non-finite, which fails every proof.
template <>
struct BoundedSum<double> {
  double lead, low, high;

  TORCHOPS_INLINE void add(double term) {
    const double sum = lead + term;
    const double error = two_sum_error(lead, term, sum);
    lead = sum;
    low = add_down(low, error);
    high = add_up(high, error);
  }

  TORCHOPS_INLINE void add_real(double term) { add(term); }

  TORCHOPS_INLINE void merge(const BoundedSum& other) {
    add(other.lead);
    low = add_down(low, other.low);
    high = add_up(high, other.high);
  }

  TORCHOPS_INLINE bool is_proved_zero() const { return low == high && lead + high == 0; }

  TORCHOPS_INLINE bool try_round(double& result) const {
    result = lead + high;
    return is_finite(high - low) && lead + low == result;
  }

  // The mean is quotient + (remainder + errors) / count; the second term is bounded both ways.
  TORCHOPS_INLINE bool try_round_mean(int64_t count, double& result) const {
    const auto divisor = static_cast<double>(count);
    const double quotient = lead / divisor;
    const double remainder = division_remainder(lead, divisor, quotient);
    result = quotient + divide_up(add_up(remainder, high), divisor);
    if (count > kMaxBoundedCount || !is_finite(high - low)) return false;
    if (result == 0) {  // A mean that underflows needs its sign from the exact sum.
      result = 0;
      return is_proved_zero();
    }
    return quotient + divide_down(add_down(remainder, low), divisor) == result;
  }
};

}  // namespace torchops
