// Sums of a few terms, float32 or narrower, at half the cost of a SumLane. They add in plain double
// and keep only the largest and the smallest nonzero magnitude, which are integer operations.
#pragma once

#include "cpu/sum_lanes.h"

namespace torchops::cpu {

// The error bound grows with the square of this, and the share of the merges shrinks with it.
inline constexpr int64_t kShortSumTerms = 32;

// Up to kCapacity sums side by side. Use them from a TORCHOPS_VECTORIZED function.
template <typename T, int64_t kCapacity>
class ShortSums {
  using Bits = BitsOf<T>;

 public:
  TORCHOPS_INLINE void clear(int64_t size) {
    for (int64_t i = 0; i < size; ++i) {
      sums_[i] = 0;
      largest_[i] = 0;
      below_smallest_[i] = static_cast<Bits>(~Bits{0});
    }
  }

  TORCHOPS_INLINE void add(const T* terms, int64_t size) {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < size; ++i) {
      const Bits magnitude = to_bits(terms[i]) & Format<T>::kMagnitude;
      sums_[i] += to_double(terms[i]);
      largest_[i] = greater(largest_[i], magnitude);
      // A zero wraps round to the top, and so does not count.
      below_smallest_[i] = lesser(below_smallest_[i], static_cast<Bits>(magnitude - 1));
    }
  }

  // `count` is the number of calls of add() since clear().
  TORCHOPS_INLINE void store(int64_t count, Lanes<SumLane<T>> lanes, int64_t size) const {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < size; ++i) lanes.store(i, as_lane(i, static_cast<double>(count)));
  }

  TORCHOPS_INLINE void merge_into(int64_t count, Lanes<SumLane<T>> lanes, int64_t size) const {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < size; ++i) {
      SumLane<T> lane = lanes.load(i);
      lane.merge(as_lane(i, static_cast<double>(count)));
      lanes.store(i, lane);
    }
  }

 private:
  // No partial sum exceeds `reach`, so each addition errs by at most 2^-53 of it. Every term is a
  // multiple of the smallest one's last place, which is above smallest × 2^-precision; within 2^53
  // such places, no addition errs at all. sum × 0 gives a non-finite sum its NaN for slack.
  TORCHOPS_INLINE SumLane<T> as_lane(int64_t i, double count) const {
    constexpr auto kExactRatio = static_cast<double>(int64_t{1} << (52 - Format<T>::kFractionBits));
    const double sum = sums_[i];
    const double reach = to_double(from_bits<T>(largest_[i])) * count;
    const double smallest = to_double(from_bits<T>(static_cast<Bits>(below_smallest_[i] + 1)));
    const double slack = reach * (count * 0x1p-53) + sum * 0;
    return {sum, reach <= smallest * kExactRatio ? 0 : slack};
  }

  // The padding keeps the arrays out of each other's cache sets.
  alignas(64) double sums_[kCapacity + 24];
  alignas(64) Bits largest_[kCapacity + 32];
  alignas(64) Bits below_smallest_[kCapacity + 32];
};

}  // namespace torchops::cpu
