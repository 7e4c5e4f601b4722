// The dot product of two rows for each update.
#pragma once

#include "core/numeric/bounded_sum.h"
#include "core/numeric/exact_sum.h"
#include "core/problem/scatter.h"

namespace torchops {

// One factor of a DotProblem: update u reads the row rows[u], or without `rows` the row u.
struct DotSide {
  Rows matrix;
  IntArray rows;
  int64_t size = 0;

  // The row that an update reads, or -1 if that is out of range.
  TORCHOPS_INLINE int64_t row_of(int64_t update) const {
    const int64_t row = rows ? rows[update] : update;
    return row >= 0 && row < size ? row : -1;
  }
};

// out[u] = the sum over the columns of round(a × b), or NaN for a row out of range. The type is
// floating-point, and count and width are positive.
struct DotProblem {
  DType dtype = DType::Float32;
  int64_t count = 0, width = 1;
  DotSide a, b;
  IntArray order;  // if given, the order in which to visit the updates; it only saves time
  void* out = nullptr;

  template <typename T>
  TORCHOPS_INLINE T term(int64_t a_row, int64_t b_row, int64_t column) const {
    return rounded_product(*a.matrix.at<T>(a_row, column), *b.matrix.at<T>(b_row, column));
  }

  template <typename T>
  TORCHOPS_INLINE T result(const BoundedSum<T>& terms, int64_t a_row, int64_t b_row) const {
    T rounded;
    if (terms.try_round(rounded)) return rounded;
    ExactSum<T> exact{};
    for (int64_t column = 0; column < width; ++column) exact.add(term<T>(a_row, b_row, column));
    return exact.round();
  }
};

}  // namespace torchops
