// How a slot's updates and its old value make its result. Every scatter kernel ends here.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/numeric/float_interval.h"

namespace torchops {

struct SumRule {
  bool include_self;
  bool mean;

  // A plain sum onto `self` treats no updates as updates that total zero, so it need not count.
  TORCHOPS_INLINE bool needs_count() const { return mean || !include_self; }
};

// `count` is the number of updates, or any positive number unless rule.needs_count().
// Consumes `updates`.
template <typename T>
TORCHOPS_INLINE T slot_result(ExactSum<T>& updates, T self, int64_t count, SumRule rule) {
  if (count == 0 || (!rule.needs_count() && updates.is_zero())) return self;
  if (rule.include_self) updates.add(self);
  return updates.round(rule.mean ? count + static_cast<int64_t>(rule.include_self) : 1);
}

// The same from an interval; false if that cannot prove the result.
template <typename Interval, typename T>
TORCHOPS_INLINE bool try_slot_result(Interval updates, T self, int64_t count, SumRule rule,
                                     T& result) {
  if (count == 0 || (!rule.needs_count() && updates.is_proved_zero())) {
    result = self;
    return true;
  }
  if (rule.include_self) updates.add(self);
  if (rule.mean) {
    return updates.try_round_mean(count + static_cast<int64_t>(rule.include_self), result);
  }
  // A NaN in `self` keeps its bits if the updates cancel, which the interval may not show.
  return updates.try_round(result) && !(rule.include_self && is_nan(self));
}

// The same for a wrapped integer sum. A mean rounds toward minus infinity.
template <typename Bits>
TORCHOPS_INLINE Bits integer_slot_result(Bits updates, Bits self, int64_t count, SumRule rule,
                                         bool is_signed) {
  if (count == 0) return self;
  const Bits sum = rule.include_self ? static_cast<Bits>(updates + self) : updates;
  if (!rule.mean) return sum;
  const auto divisor = static_cast<uint64_t>(count) + static_cast<uint64_t>(rule.include_self);
  // For a negative x, floor(x / n) = ~(~x / n).
  const Bits flip = is_signed && (sum >> (8 * sizeof(Bits) - 1)) != 0 ? ~Bits{0} : 0;
  return static_cast<Bits>(static_cast<Bits>(sum ^ flip) / divisor) ^ flip;
}

}  // namespace torchops
