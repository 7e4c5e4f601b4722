// Exact sums of float32 terms, rounded once to a 16-bit type.
#pragma once

#include "core/numeric/slot_result.h"

namespace torchops {

// sum / count, rounded once to T. Consumes `sum`.
//
// Every value at which rounding to T changes is a float, and no float lies strictly between the
// exact value and the float nearest to it. So that float, moved toward the exact value by less than
// its last place, rounds as the exact value does.
template <typename T>
TORCHOPS_OUTLINE T round_to_narrower(ExactSum<float>& sum, int64_t count) {
  ExactSum<float> remainder = sum;
  const float nearest = sum.round(count);
  if (nearest == 0 || !is_finite(nearest)) return round_to<T>(nearest);
  ExactSum<float> multiple{};
  multiple.add(-nearest);
  for (; count != 0; count >>= 1) {  // remainder -= count × nearest, by doubling
    if ((count & 1) != 0) remainder.merge(multiple);
    multiple.merge(multiple);
  }
  const float side = remainder.round();
  const double nudge = fabs(double{nearest}) * 0x1p-28;
  return round_to<T>(nearest + (side > 0 ? nudge : side < 0 ? -nudge : 0.0));
}

template <typename T>
  requires(sizeof(T) == 2)
TORCHOPS_INLINE T slot_result(ExactSum<float>& updates, T self, int64_t count, SumRule rule) {
  if (count == 0 || (!rule.needs_count() && updates.is_zero())) return self;
  if (rule.include_self) updates.add(to_float(self));
  return round_to_narrower<T>(updates,
                              rule.mean ? count + static_cast<int64_t>(rule.include_self) : 1);
}

}  // namespace torchops
