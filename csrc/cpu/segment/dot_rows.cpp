#include "cpu/segment/dot_rows.h"

#include "core/problem/thresholds.h"
#include "cpu/common/sum_lanes.h"
#include "cpu/scatter/rows.h"

namespace torchops::cpu {
namespace {

// Enough independent additions to hide their latency, and few enough to merge quickly.
constexpr int64_t kDotLanes = 16;

template <typename Formula>
TORCHOPS_INLINE BoundedSum<typename Formula::Term> add_channels(const DotProblem& problem,
                                                                const Formula formula,
                                                                int64_t a_row, int64_t b_row,
                                                                int64_t head) {
  using T = typename Formula::Element;
  using Lane = SumLane<typename Formula::Term>;
  Lane total{};
  int64_t column = head * problem.channels;
  const int64_t end = column + problem.channels;
  if (problem.channels >= 2 * kDotLanes && problem.a.matrix.column_stride == 1 &&
      problem.b.matrix.column_stride == 1) {
    const T* a = problem.a.matrix.at<T>(a_row, 0);
    const T* b = problem.b.matrix.at<T>(b_row, 0);
    double words[Lanes<Lane>::kWords * kDotLanes] = {};
    const Lanes<Lane> lanes{words, kDotLanes};
    for (; column + kDotLanes <= end; column += kDotLanes) {
#pragma GCC unroll 1  // or it is unrolled before it can be vectorized
      for (int64_t i = 0; i < kDotLanes; ++i) {
        Lane lane = lanes.load(i);
        lane.add(formula.term(a[column + i], b[column + i], formula.attention_at(column + i)));
        lanes.store(i, lane);
      }
    }
    for (int64_t i = 0; i < kDotLanes; ++i) total.merge(lanes.load(i));
  }
  for (; column < end; ++column) total.add(formula.term_at(a_row, b_row, column));
  return total.bounded();
}

template <typename Formula>
TORCHOPS_VECTORIZED void dot_range(const DotProblem& problem, int64_t begin, int64_t end) {
  using T = typename Formula::Element;
  const Formula formula(problem);
  const int64_t row_bytes = problem.heads * problem.channels * int64_t{sizeof(T)};
  for (int64_t place = begin; place < end; ++place) {
    const int64_t next = lesser(place + kPrefetchRows, end - 1);
    for (const DotSide* side : {&problem.a, &problem.b}) {
      const int64_t row = side->row_of(problem.order ? problem.order[next] : next);
      if (row >= 0) prefetch_row(side->matrix.at<T>(row, 0), row_bytes);
    }
    const int64_t update = problem.order ? problem.order[place] : place;
    const int64_t a_row = problem.a.row_of(update);
    const int64_t b_row = problem.b.row_of(update);
    for (int64_t head = 0; head < problem.heads; ++head) {
      BoundedSum<typename Formula::Term> sum{};
      if (a_row >= 0 && b_row >= 0) sum = add_channels(problem, formula, a_row, b_row, head);
      formula.store(sum, update, head, a_row, b_row);
    }
  }
}

}  // namespace

void dot_rows(const DotProblem& problem) {
  const int64_t grain =
      ceil_div(thresholds::kCpuScatterElementsPerThread, problem.heads * problem.channels);
  parallel_for(problem.count, grain, [&](int64_t begin, int64_t end) {
    visit_dot_formula(problem, [&]<typename Formula>(std::type_identity<Formula>) {
      dot_range<Formula>(problem, begin, end);
    });
  });
}

}  // namespace torchops::cpu
