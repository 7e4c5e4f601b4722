// The CPU's fast sum. Directed rounding is slow here, so a lane adds to nearest and totals the
// size of its TwoSum errors, which needs no branch. It becomes a BoundedSum to be rounded.
#pragma once

#include "core/bounded_sum.h"
#include "cpu/lanes.h"
#include "cpu/runtime.h"

namespace torchops::cpu {

// Start from SumLane<T>{}. Holds up to 2^50 additions.
template <typename T>
struct SumLane {
  using Word = double;
  double sum, slack;

  TORCHOPS_INLINE void add_double(double term) {
    const double next = sum + term;
    slack += fabs(two_sum_error(sum, term, next));
    sum = next;
  }

  TORCHOPS_INLINE void add(T term) { add_double(to_double(term)); }

  TORCHOPS_INLINE void merge(const SumLane& other) {
    add_double(other.sum);
    slack += other.slack;
  }

  // The errors total at most slack × (1 + 2^-53)^additions < 1.2 × slack, and sum ± margin is
  // itself rounded by at most 2^-53 of its size; the margin covers both. A sum that is NaN or
  // infinite has a NaN for slack, and so no margin.
  TORCHOPS_INLINE BoundedSum<T> bounded() const {
    const double margin = slack > 0 ? 2 * slack + fabs(sum) * 0x1p-52 : 0;
    return {sum - margin, sum + margin};
  }
};

// As in BoundedSum<double>, the narrow kind of lane adds up the errors of a leading sum.
template <>
struct SumLane<double> {
  using Word = double;
  double lead, tail, slack;

  TORCHOPS_INLINE void add(double term) {
    const double next = lead + term;
    add_to_tail(two_sum_error(lead, term, next));
    lead = next;
  }

  TORCHOPS_INLINE void add_double(double term) { add(term); }

  TORCHOPS_INLINE void merge(const SumLane& other) {
    add(other.lead);
    add_to_tail(other.tail);
    slack += other.slack;
  }

  TORCHOPS_INLINE BoundedSum<double> bounded() const {
    const BoundedSum<float> errors = SumLane<float>{tail, slack}.bounded();
    return {lead, errors.low, errors.high};
  }

 private:
  TORCHOPS_INLINE void add_to_tail(double error) {
    SumLane<float> errors{tail, slack};
    errors.add_double(error);
    tail = errors.sum;
    slack = errors.slack;
  }
};

// Adds terms[i] to lane i. Call it from a TORCHOPS_VECTORIZED function.
template <typename T>
TORCHOPS_INLINE void add_to_lanes(Lanes<SumLane<T>> lanes, const T* terms, int64_t count) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    SumLane<T> lane = lanes.load(i);
    lane.add(terms[i]);
    lanes.store(i, lane);
  }
}

namespace lane_steps {

// A scatter keeps these bits of its target if the updates total zero.
template <typename T>
TORCHOPS_INLINE bool may_be_kept(BitsOf<T> start) {
  return (start == Format<T>::kSign) | is_nan(from_bits<T>(start));
}

// Whether each lane plus its start is an exact double, as with most data, and no start may be kept.
template <typename T>
TORCHOPS_INLINE bool are_exact(Lanes<SumLane<T>> lanes, const T* start, int64_t count) {
  uint64_t slack_bits = 0;
  BitsOf<T> kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    SumLane<T> lane = lanes.load(i);
    lane.add(start[i]);
    slack_bits |= to_bits(lane.slack);  // A NaN in `start` shows here.
  }
  for (int64_t i = 0; i < count; ++i) kept |= to_bits(start[i]) == Format<T>::kSign ? 1 : 0;
  return slack_bits == 0 && kept == 0;
}

template <bool kMean, typename T>
TORCHOPS_INLINE bool try_round(const BoundedSum<T>& sum, int64_t divisor, T& result) {
  // A lane holds fewer terms than the limit; saying so takes a branch out of the loops.
  return kMean ? sum.try_round_mean(lesser(divisor, kMaxBoundedCount), result)
               : sum.try_round(result);
}

// Stores bits, since a loop that stores a struct does not vectorize.
template <typename T>
TORCHOPS_INLINE void store_bits(T* place, BitsOf<T> bits) {
  memcpy(place, &bits, sizeof(T));
}

}  // namespace lane_steps

// out[i] = lane i plus start[i], over `divisor`, the number of terms, if kMean. Returns whether all
// are proved. If not, unproved[i] is nonzero and out[i] is start[i] for those that are not, and
// where start[i] is -0 or NaN. `start` may be `out`.
template <bool kMean, typename T>
TORCHOPS_WIDELY_VECTORIZED bool try_round_lanes(Lanes<SumLane<T>> lanes, const T* start,
                                                int64_t divisor, int64_t count, T* out,
                                                BitsOf<T>* unproved) {
  using Bits = BitsOf<T>;
  if constexpr (sizeof(T) < sizeof(double)) {
    // An interval of one point takes less than half the work. A look at the first lane spares
    // data that is seldom exact the whole test.
    if (count > 0 && lanes.load(0).slack == 0 && lane_steps::are_exact(lanes, start, count)) {
      TORCHOPS_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        const double sum = lanes.load(i).sum + to_double(start[i]);
        T result;
        lane_steps::try_round<kMean>(BoundedSum<T>{sum, sum}, divisor, result);
        lane_steps::store_bits(out + i, to_bits(result));
      }
      return true;
    }
  }
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const Bits first = to_bits(start[i]);
    SumLane<T> lane = lanes.load(i);
    lane.add(from_bits<T>(first));
    T result;
    const bool rounded = lane_steps::try_round<kMean>(lane.bounded(), divisor, result);
    // Selects between numbers vectorize; logic on these conditions does not.
    const Bits kept = lane_steps::may_be_kept<T>(first) ? first : 0;
    const Bits failed = rounded ? kept : static_cast<Bits>(first | 1);
    lane_steps::store_bits(out + i, failed != 0 ? first : to_bits(result));
    unproved[i] = failed;
  }
  // Within the loop above, this would stop GCC from vectorizing it.
  Bits any = 0;
  for (int64_t i = 0; i < count; ++i) any |= unproved[i];
  return any == 0;
}

}  // namespace torchops::cpu
