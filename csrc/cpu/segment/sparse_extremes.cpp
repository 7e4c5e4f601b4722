#include "cpu/segment/sparse_extremes.h"

#include <algorithm>

#include "core/numeric/ordering.h"
#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {
namespace {

// The best terms of this many columns stay in the first-level cache.
constexpr int64_t kExtremeColumns = 256;

template <typename T>
TORCHOPS_VECTORIZED void find_row_extremes(const SparseExtremes& problem,
                                           Ordering<BitsOf<T>> ordering, int64_t row, int64_t first,
                                           int64_t count) {
  BitsOf<T> keys[kExtremeColumns];
  int64_t winners[kExtremeColumns];
  const int64_t begin = problem.offsets[row];
  const int64_t end = problem.offsets[row + 1];
  const auto* values = static_cast<const T*>(problem.values);
  const int64_t stride = problem.dense.column_stride;
  // No key is below 0, so the first entry wins unless a later one is strictly better.
  std::fill_n(keys, count, 0);
  std::fill_n(winners, count, begin < end ? begin : problem.entries);
  for (int64_t entry = begin; entry < end; ++entry) {
    const T* elements = problem.dense.at<T>(problem.columns[entry], first);
    const T value = values[entry];
    for (int64_t i = 0; i < count; ++i) {
      const auto key =
          ordering.key_with_equal_zeros(to_bits(rounded_product(elements[i * stride], value)));
      winners[i] = key > keys[i] ? entry : winners[i];
      keys[i] = greater(keys[i], key);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t output = row * problem.width + first + i;
    const int64_t winner = winners[i];
    static_cast<T*>(problem.out)[output] =
        begin < end ? rounded_product(*problem.dense.at<T>(problem.columns[winner], first + i),
                                      values[winner])
                    : T{};
    if (problem.columns.wide) {
      static_cast<int64_t*>(problem.winners)[output] = winner;
    } else {
      static_cast<int32_t*>(problem.winners)[output] = static_cast<int32_t>(winner);
    }
  }
}

}  // namespace

void sparse_extremes(const SparseExtremes& problem) {
  const int64_t row_work = (problem.entries / problem.rows + 1) * problem.width;
  visit_float(problem.dtype, [&]<typename T>(T) {
    const auto ordering = Ordering<BitsOf<T>>::of(problem.dtype, problem.largest);
    const auto find_rows = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t first = 0; first < problem.width; first += kExtremeColumns) {
          find_row_extremes<T>(problem, ordering, row, first,
                               lesser(kExtremeColumns, problem.width - first));
        }
      }
    };
    parallel_for(problem.rows, ceil_div(thresholds::kElementwiseGrain, row_work), find_rows);
  });
}

void multiply_elements(DType dtype, void* a, const void* b, int64_t count) {
  visit_float(dtype, [&]<typename T>(T) {
    parallel_for(count, thresholds::kElementwiseGrain, [&](int64_t begin, int64_t end) {
      auto* products = static_cast<T*>(a);
      for (int64_t i = begin; i < end; ++i) {
        products[i] = rounded_product(products[i], static_cast<const T*>(b)[i]);
      }
    });
  });
}

}  // namespace torchops::cpu
