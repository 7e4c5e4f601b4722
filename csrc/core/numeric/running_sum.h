// A sum that is carried through many steps. An interval of two doubles would widen by a last place
// at each one; this keeps a leading double and an interval around its errors, whatever T is.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/numeric/float_interval.h"

namespace torchops {

// Start from RunningSum<T>{}.
template <typename T>
struct RunningSum {
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  BoundedSum<double> wide;

  TORCHOPS_INLINE void add(T term) { wide.add(to_double(term)); }

  TORCHOPS_INLINE void merge(const RunningSum& other) { wide.merge(other.wide); }

  TORCHOPS_INLINE void merge(const BoundedSum<T>& step) {
    if constexpr (kIsDouble) {
      wide.merge(step);
    } else {
      wide.add(step.high);
      wide.low = add_down(wide.low, add_down(step.low, -step.high));
    }
  }

  // A narrower type cannot overflow `lead`, so a lead that is not finite is the sum.
  TORCHOPS_INLINE BoundedSum<T> interval() const {
    if constexpr (kIsDouble) {
      return wide;
    } else {
      if (!is_finite(wide.lead)) return {wide.lead, wide.lead};
      return {add_down(wide.lead, wide.low), add_up(wide.lead, wide.high)};
    }
  }

  // Adds this sum to `exact` if the interval is a point, as it is unless the terms span over a
  // hundred bits.
  TORCHOPS_INLINE bool try_add_to(ExactSum<T>& exact) const {
    if (!kIsDouble && !is_finite(wide.lead)) {
      exact.specials |= special_flag(wide.lead);
      return true;
    }
    if (wide.low != wide.high || !is_finite(wide.lead) || !is_finite(wide.low)) return false;
    add_multiple(exact, wide.lead);
    add_multiple(exact, wide.low);
    return true;
  }

  // Consumes `exact`.
  TORCHOPS_INLINE static RunningSum of(ExactSum<T>& exact) {
    if (exact.specials != 0) return {{to_double(exact.round()), 0, 0}};
    // A negative sum has digits up to the last limb, which for float64 no double could hold.
    const double sign = exact.take_sign();
    RunningSum sum{};
    for (int i = ExactSum<T>::kLimbs; i-- > 0;) {
      if (exact.limbs[i] == 0) continue;
      const auto digit = static_cast<double>(exact.limbs[i]);
      sum.wide.add(ldexp(sign * digit, kDigitBits * i + Format<T>::kQuantum));
    }
    return sum;
  }

 private:
  // Sums of T and their rounding errors are multiples of T's quantum.
  TORCHOPS_INLINE static void add_multiple(ExactSum<T>& exact, double value) {
    if constexpr (kIsDouble) {
      exact.add(value);
    } else {
      // Scaled so that T's quantum starts a limb of a double's digits, above the subnormals. The
      // digits below that limb are then zeros.
      constexpr int kSkippedLimbs = 2;
      constexpr int kShift =
          Format<double>::kQuantum + kSkippedLimbs * kDigitBits - Format<T>::kQuantum;
      const Digits<double> digits(ldexp(value, kShift));
      const int64_t parts[] = {digits.low, static_cast<uint32_t>(digits.high),
                               digits.high >> kDigitBits};
      for (int i = 0; i < 3; ++i) {
        if (parts[i] != 0) exact.limbs[digits.limb + i - kSkippedLimbs] += parts[i];
      }
    }
  }
};

// Adds a finite float32 that is a multiple of T's quantum, as sums of T and their errors are.
template <typename T>
TORCHOPS_INLINE void add_float_multiple(ExactSum<T>& exact, float part) {
  constexpr int kShift = Format<float>::kQuantum - Format<T>::kQuantum;
  // This makes T's quantum float32's.
  const auto scale = from_bits<float>((Format<float>::kBias + kShift) << 23);
  const Digits<float> digits(part * scale);
  exact.limbs[digits.limb] += digits.low;
  exact.limbs[digits.limb + 1] += digits.high;
}

// A total of terms that span some 85 bits, in float32 alone. Each level adds the rounding errors of
// the one before, which TwoSum gives exactly, so the levels hold the total unless the last one
// rounds too. Overflow and special terms make that error a NaN. Start from FloatCascade<T>{}.
template <typename T>
struct FloatCascade {
  float levels[4];
  bool has_rounded;

  TORCHOPS_INLINE void add(T term) {
    float rest = to_float(term);
    for (float& level : levels) {
      const float sum = level + rest;
      rest = two_sum_error(level, rest, sum);
      level = sum;
    }
    has_rounded |= rest != 0;
  }

  TORCHOPS_INLINE bool try_add_to(ExactSum<T>& exact) const {
    if (has_rounded) return false;
    for (const float level : levels) add_float_multiple(exact, level);
    return true;
  }
};

// The members of RunningSum, without float64. A FloatInterval that is merged into already keeps a
// leading sum.
template <typename T>
struct RunningFloatSum {
  FloatInterval<T> sum;

  TORCHOPS_INLINE void add(T term) { sum.add(term); }
  TORCHOPS_INLINE void merge(const RunningFloatSum& other) { sum.merge(other.sum); }
  TORCHOPS_INLINE void merge(const FloatInterval<T>& step) { sum.merge(step); }
  TORCHOPS_INLINE FloatInterval<T> interval() const { return sum; }

  TORCHOPS_INLINE bool try_add_to(ExactSum<T>& exact) const {
    if (sum.low != sum.high || !is_finite(sum.low) || !is_finite(sum.lead)) return false;
    const float parts[] = {sum.upper, sum.lead, sum.low};
    for (const float part : parts) add_float_multiple(exact, part);
    return true;
  }

  // Consumes `exact`.
  TORCHOPS_INLINE static RunningFloatSum of(ExactSum<T>& exact) {
    RunningFloatSum running{};
    if (exact.specials != 0) running.sum.add_real(NAN);
    const int sign = exact.take_sign();
    for (int i = ExactSum<T>::kLimbs; i-- > 0;) {
      if (exact.limbs[i] == 0) continue;
      running.sum.add_scaled(sign * exact.limbs[i], kDigitBits * i + Format<T>::kQuantum);
      running.sum.carry();
    }
    return running;
  }
};

template <typename T>
using FastRunningSum =
    std::conditional_t<kAvoidsFloat64 && sizeof(T) < 8, RunningFloatSum<T>, RunningSum<T>>;

}  // namespace torchops
