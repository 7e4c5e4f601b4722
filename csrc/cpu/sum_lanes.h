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

// out[i] = lane i plus start[i], over `divisor`, the number of terms, if kMean. Where that is not
// proved, or start[i] is -0 or NaN, whose bits a scatter may have to keep, it makes unproved[i]
// nonzero and leaves start[i] in out[i]. Returns whether all are proved. `start` may be `out`.
template <bool kMean, typename T>
TORCHOPS_VECTORIZED bool try_round_lanes(Lanes<SumLane<T>> lanes, const T* start, int64_t divisor,
                                         int64_t count, T* out, BitsOf<T>* unproved) {
  using Bits = BitsOf<T>;
  // A lane holds fewer terms than this; saying so takes a branch out of the loop.
  const int64_t terms = lesser(divisor, kMaxBoundedCount);
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const Bits first = to_bits(start[i]);
    SumLane<T> lane = lanes.load(i);
    lane.add(from_bits<T>(first));
    T result;
    const bool rounded =
        kMean ? lane.bounded().try_round_mean(terms, result) : lane.bounded().try_round(result);
    // Selects between numbers vectorize; logic on these conditions does not.
    const Bits special = (first == Format<T>::kSign) | is_nan(from_bits<T>(first)) ? first : 0;
    const Bits failed = rounded ? special : static_cast<Bits>(first | 1);
    const Bits bits = failed != 0 ? first : to_bits(result);
    memcpy(out + i, &bits, sizeof(T));
    unproved[i] = failed;
  }
  // Within the loop above, this would stop GCC from vectorizing it.
  Bits any = 0;
  for (int64_t i = 0; i < count; ++i) any |= unproved[i];
  return any == 0;
}

}  // namespace torchops::cpu
