// Parts of a scatter that are scatters of their own.
#pragma once

#include "core/problem/scatter.h"

namespace torchops {

inline Rows rows_from(const Rows& rows, int64_t first, DType type) {
  if (rows.data == nullptr) return rows;
  return {static_cast<char*>(rows.data) + first * rows.row_stride * size_of(type), rows.row_stride,
          rows.column_stride};
}

// The same problem with its target starting at `key`.
inline ScatterProblem target_from(const ScatterProblem& problem, int64_t key) {
  ScatterProblem part = problem;
  part.self = rows_from(problem.self, key, problem.dtype);
  part.out = rows_from(problem.out, key, problem.dtype);
  return part;
}

// Up to `count` outer rows of the index, from `first`. They share no slot with the others.
inline ScatterProblem outer_rows(const ScatterProblem& problem, int64_t first, int64_t count) {
  const ScatterIndex& index = problem.index;
  ScatterProblem part = target_from(problem, first * index.slots * index.inner);
  part.src = rows_from(problem.src, first * index.length * index.inner, problem.dtype);
  part.index.outer = lesser(count, index.outer - first);
  part.index.values.data = static_cast<const char*>(index.values.data) +
                           first * index.outer_stride * (index.values.wide ? 8 : 4);
  return part;
}

}  // namespace torchops
