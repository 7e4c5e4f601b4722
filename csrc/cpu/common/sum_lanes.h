// The CPU's fast sum where UpwardLane does not serve: for float64, and beside arithmetic that must
// round to nearest. A lane totals the size of its TwoSum errors, which needs no branch. It becomes
// a BoundedSum to be rounded.
#pragma once

#include "core/numeric/bounded_sum.h"
#include "cpu/common/lanes.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {

// Start from SumLane<T>{}. Holds up to 2^50 additions.
template <typename T>
struct SumLane {
  using Word = double;
  double sum, slack;

  TORCHOPS_INLINE void add_real(double term) {
    const double next = sum + term;
    slack += fabs(two_sum_error(sum, term, next));
    sum = next;
  }

  TORCHOPS_INLINE void add(T term) { add_real(to_double(term)); }

  TORCHOPS_INLINE void merge(const SumLane& other) {
    add_real(other.sum);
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

  TORCHOPS_INLINE void add_real(double term) { add(term); }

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
    errors.add_real(error);
    tail = errors.sum;
    slack = errors.slack;
  }
};

}  // namespace torchops::cpu
