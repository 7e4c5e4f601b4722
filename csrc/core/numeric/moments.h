// The fast way to a variance, a standard deviation or a Euclidean norm: sums of the terms and their
// squares in about twice the terms' precision, with a bound on the error that proves the rounding.
// Where it does not, the caller redoes that output with ExactMoments.
#pragma once

#include "core/numeric/double_double.h"

namespace torchops {

// The result is the sum of the squares of `count` terms over `degrees`, or the root of that.
struct SpreadRule {
  bool centred;  // whether the squares are of the distances from the mean
  bool root;
  int64_t count;
  double degrees;  // 0, or from 2^-53 to 2^64
};

// Sums of the terms' distances from `shift`, which is 0 for a norm and else one of the terms. That
// keeps a large mean from cancelling, and makes the sums of equal terms exactly 0. Wide is double
// for float64 terms, else float. Start from Moments<Wide>{} and set `shift`.
template <typename Wide>
struct Moments {
  using Word = double;
  static constexpr double kUnit = 0x1p-53;

  double sum, squares, shift;

  TORCHOPS_INLINE void set_shift(float term) { shift = term; }

  TORCHOPS_INLINE Moments emptied() const { return {0, 0, shift}; }

  TORCHOPS_INLINE void add(float term) {
    const double distance = term - shift;
    sum += distance;
    squares = fma(distance, distance, squares);
  }

  TORCHOPS_INLINE void merge(const Moments& other) {
    sum += other.sum;
    squares += other.squares;
  }
};

template <>
struct Moments<double> {
  using Word = double;
  static constexpr double kUnit = DoubleDouble::kUnit;
  // Within these, nothing on the way to a result overflows, and what underflows is far below kUnit.
  static constexpr double kLeastSquares = 0x1p-700, kMostSquares = 0x1p+900;

  DoubleDouble sum, squares;
  double shift;

  TORCHOPS_INLINE void set_shift(double term) { shift = term; }

  TORCHOPS_INLINE Moments emptied() const { return {{}, {}, shift}; }

  TORCHOPS_INLINE void add(double term) {
    const DoubleDouble distance = DoubleDouble::sum_of(term, -shift);
    const double square = distance.high * distance.high;
    const double error = fma(distance.high, distance.high, -square);
    // Keeps a square that underflows from passing for that of 0.
    const double trace = lesser(fabs(distance.high), 0x1p-900);
    sum = sum + distance;
    squares = squares + DoubleDouble{square, fma(2 * distance.high, distance.low, error + trace)};
  }

  TORCHOPS_INLINE void merge(const Moments& other) {
    sum = sum + other.sum;
    squares = squares + other.squares;
  }
};

// Two doubles that round to an output type as the ends of an interval around the result do. If
// they round alike, so does the result.
struct SpreadBounds {
  double low, high;
};

// With u = kUnit, Q the sum of squares and at most k additions between any term and a total, the
// computed Q is off by (k + 2) u Q. The computed sum is off by (k + 1) u Σ|d|, and both it and Σ|d|
// are at most √(count Q), so its square over the count is off by 2 (k + 1) u Q. The steps below
// add under 16 u Q. A margin of 4 (k + 8) u Q covers these and their products.
template <typename Wide>
class SpreadProof {
  using Real = decltype(Moments<Wide>::sum);
  static constexpr bool kIsDouble = std::is_same_v<Wide, double>;

 public:
  SpreadProof(SpreadRule rule, int64_t longest_chain)
      : rule_(rule),
        inverse_count_(reciprocal(static_cast<double>(rule.count))),
        inverse_degrees_(reciprocal(rule.degrees)),
        margin_(4 * static_cast<double>(longest_chain + 8) * Moments<Wide>::kUnit) {}

  TORCHOPS_INLINE SpreadBounds bounds(const Moments<Wide>& moments) const {
    constexpr SpreadBounds kUnknown{0, INFINITY};
    const double squares = nearest_double(moments.squares);
    if (squares == 0) return exactly(rule_.degrees == 0 ? NAN : 0.0F);
    if constexpr (kIsDouble) {
      using Limits = Moments<double>;
      const bool in_range = squares >= Limits::kLeastSquares && squares <= Limits::kMostSquares;
      if (!in_range) return kUnknown;
    } else if (!is_finite(squares)) {  // Only a term that is not finite does that.
      return exactly(rule_.centred ? NAN : squares);
    }
    if (rule_.degrees == 0) return exactly(INFINITY);

    Real spread = moments.squares;
    if (rule_.centred) spread = spread - moments.sum * moments.sum * inverse_count_;
    const Real margin = as_real(squares * margin_);
    Real low = (spread - margin) * inverse_degrees_;
    Real high = (spread + margin) * inverse_degrees_;
    if (!(nearest_double(low) > 0)) return kUnknown;
    if (rule_.root) {
      low = square_root(low);
      high = square_root(high);
    }
    return {nearest_double(low), nearest_double(high)};
  }

 private:
  TORCHOPS_INLINE static SpreadBounds exactly(double value) { return {value, value}; }

  TORCHOPS_INLINE static Real as_real(double value) {
    if constexpr (kIsDouble) {
      return {value, 0};
    } else {
      return value;
    }
  }

  static Real reciprocal(double value) {
    if constexpr (kIsDouble) {
      return as_real(value).reciprocal();
    } else {
      return 1 / value;
    }
  }

  SpreadRule rule_;
  Real inverse_count_, inverse_degrees_;
  double margin_;
};

}  // namespace torchops
