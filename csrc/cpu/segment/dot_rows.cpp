#include "cpu/segment/dot_rows.h"

#include "core/problem/thresholds.h"
#include "cpu/common/sum_lanes.h"
#include "cpu/scatter/rows.h"

namespace torchops::cpu {
namespace {

// Enough independent additions to hide their latency, and few enough to merge quickly.
constexpr int64_t kDotLanes = 16;

template <typename T>
TORCHOPS_INLINE BoundedSum<T> add_products(const DotProblem& problem, int64_t a_row,
                                           int64_t b_row) {
  using DotLanes = Lanes<SumLane<T>>;
  SumLane<T> total{};
  int64_t column = 0;
  if (problem.width >= 2 * kDotLanes && problem.a.matrix.column_stride == 1 &&
      problem.b.matrix.column_stride == 1) {
    const T* a = problem.a.matrix.at<T>(a_row, 0);
    const T* b = problem.b.matrix.at<T>(b_row, 0);
    double words[DotLanes::kWords * kDotLanes] = {};
    const DotLanes lanes{words, kDotLanes};
    for (; column + kDotLanes <= problem.width; column += kDotLanes) {
#pragma GCC unroll 1  // or it is unrolled before it can be vectorized
      for (int64_t i = 0; i < kDotLanes; ++i) {
        SumLane<T> lane = lanes.load(i);
        lane.add(rounded_product(a[column + i], b[column + i]));
        lanes.store(i, lane);
      }
    }
    for (int64_t i = 0; i < kDotLanes; ++i) total.merge(lanes.load(i));
  }
  for (; column < problem.width; ++column) total.add(problem.term<T>(a_row, b_row, column));
  return total.bounded();
}

template <typename T>
TORCHOPS_VECTORIZED void dot_range(const DotProblem& problem, int64_t begin, int64_t end) {
  for (int64_t place = begin; place < end; ++place) {
    const int64_t next = lesser(place + kPrefetchRows, end - 1);
    for (const DotSide* side : {&problem.a, &problem.b}) {
      const int64_t row = side->row_of(problem.order ? problem.order[next] : next);
      if (row >= 0) prefetch_row(side->matrix.at<T>(row, 0), problem.width * int64_t{sizeof(T)});
    }
    const int64_t update = problem.order ? problem.order[place] : place;
    const int64_t a_row = problem.a.row_of(update);
    const int64_t b_row = problem.b.row_of(update);
    static_cast<T*>(problem.out)[update] =
        a_row < 0 || b_row < 0
            ? computed_nan<T>()
            : problem.result(add_products<T>(problem, a_row, b_row), a_row, b_row);
  }
}

}  // namespace

void dot_rows(const DotProblem& problem) {
  parallel_for(problem.count, ceil_div(thresholds::kCpuScatterElementsPerThread, problem.width),
               [&](int64_t begin, int64_t end) {
                 visit_float(problem.dtype,
                             [&]<typename T>(T) { dot_range<T>(problem, begin, end); });
               });
}

}  // namespace torchops::cpu
