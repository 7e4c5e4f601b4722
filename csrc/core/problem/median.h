// The lower median of each line, with the position of the first element that equals it.
#pragma once

#include "core/numeric/ordering.h"
#include "core/problem/lines.h"

namespace torchops {

struct MedianProblem : Lines {
  bool skips_nan = false;  // otherwise a line with a NaN has its first NaN as its median
  void* values = nullptr;
  int64_t* positions = nullptr;
};

template <typename Bits>
struct MedianJob : MedianProblem {
  Ordering<Bits> ordering;

  explicit MedianJob(const MedianProblem& problem)
      : MedianProblem(problem), ordering(Ordering<Bits>::of(problem.dtype, /*largest=*/true)) {}

  TORCHOPS_INLINE Line<const Bits> line(int64_t number) const {
    return input<Bits>(number / inner, number % inner);
  }

  // NaNs have the largest key.
  TORCHOPS_INLINE Bits key(Bits value) const { return ordering.key_with_equal_zeros(value); }

  TORCHOPS_INLINE bool is_nan_key(Bits key) const {
    return ordering.is_float() && key == Ordering<Bits>::kAll;
  }

  // The median's place among the sorted keys of a line with so many NaNs.
  TORCHOPS_INLINE int64_t rank(int64_t nans) const {
    if (nans == length || (nans > 0 && !skips_nan)) return length - 1;
    return (length - nans - 1) / 2;
  }

  TORCHOPS_INLINE void write(int64_t number, Line<const Bits> elements, int64_t position) const {
    static_cast<Bits*>(values)[number] = elements[position];
    positions[number] = position;
  }
};

}  // namespace torchops
