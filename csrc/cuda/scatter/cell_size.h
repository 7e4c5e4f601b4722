// The size of one output's accumulator in a shared-memory table (cells.cuh), for the planners.
#pragma once

#include <algorithm>

#include "cuda/scatter/planning.h"

namespace torchops {

struct CellSize {
  int64_t words, word_bytes;

  int64_t bytes() const { return words * word_bytes; }
  int64_t total_bytes() const { return words * int64_t{sizeof(int64_t)}; }

  // The cells that fit beside `other_bytes`, in whole lines of banks.
  int64_t capacity(DeviceLimits limits, int64_t other_bytes = 0) const {
    const int64_t free_bytes =
        limits.shared_bytes_per_block - geometry::kReservedSharedBytes - other_bytes;
    return std::max<int64_t>(free_bytes, 0) / bytes() / geometry::kWarp * geometry::kWarp;
  }
};

// Nothing for a reduction that depends on the positions of its updates, or for rows too far apart
// for the kernels' 32-bit strides.
inline std::optional<CellSize> cell_size(const ScatterProblem& problem) {
  if (!has_near_rows(problem)) return std::nullopt;
  const int64_t count_words = counts_updates(problem) ? 1 : 0;
  const bool wide = size_of(problem.dtype) == 8;
  switch (combine_of(problem)) {
    case Combine::FloatSum: {
      const int digits =
          visit_float(problem.dtype, []<typename T>(T) { return geometry::kCellDigits<T>; });
      return CellSize{digits + 1 + count_words, 4};
    }
    case Combine::IntegerSum:
      return CellSize{(wide ? 2 : 1) + count_words, 4};
    case Combine::Extreme:
      return CellSize{1 + count_words, wide ? 8 : 4};
    default:
      return std::nullopt;
  }
}

}  // namespace torchops
