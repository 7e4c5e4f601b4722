#include <algorithm>
#include <numeric>

#include "core/problem/thresholds.h"
#include "cpu/reduce/reduce.h"
#include "cpu/reduce/tiles.h"

namespace torchops::cpu {
namespace {

using namespace thresholds;

int longest_axis(const Axes& axes) {
  const Axis* longest =
      std::ranges::max_element(axes.axes, axes.axes + axes.count, {}, &Axis::size);
  return static_cast<int>(longest - axes.axes);
}

bool has_cheap_rows(const ReduceProblem& problem) {
  if (is_sum(problem.reduction)) return problem.out_type != DType::Float64;
  return has_position(problem.reduction) && size_of(problem.in_type) == 8 &&
         !is_floating(problem.in_type);
}

// In float32 terms of a sum.
int64_t work_of(const ReduceProblem& problem) {
  const int64_t passes = has_position(problem.reduction) ? 2 : 1;
  const int64_t words = ceil_div(size_of(problem.in_type), sizeof(float));
  return problem.outputs * (problem.terms * words * passes + kCpuWorkPerOutput);
}

// Sets the width of the tiles, and whether to split their terms.
void share_among_threads(const ReduceProblem& problem, int64_t widest, ReducePlan& plan) {
  const int64_t threads = plan.threads;
  const int64_t line = problem.kept[plan.tile_axis].size;
  const int64_t lines = problem.outputs / line;
  const bool repays_split =
      problem.terms >= threads * (plan.along_rows ? kCpuSplitRowMinTerms : kCpuRowsMinTerms);
  const int64_t fewest_per_line = ceil_div(line, widest);
  const int64_t whole_width = ceil_div(line, fewest_per_line);
  plan.tile_width = whole_width;
  if (lines * fewest_per_line < threads * kCpuTilesPerThread) {
    // Rows lose nothing in narrow tiles. Columns do, and stay wide if a split can stand in.
    const int64_t narrowest = plan.along_rows ? 1
                              : repays_split  ? kCpuColumnsMinWidth
                                              : kCpuRowsMinTerms;
    const int64_t per_line = round_up(fewest_per_line, threads / std::gcd(threads, lines));
    plan.tile_width = greater(ceil_div(line, per_line), lesser(narrowest, whole_width));
  }
  const int64_t tiles = lines * ceil_div(line, plan.tile_width);
  const int64_t busiest = ceil_div(tiles, threads) * plan.tile_width;
  const bool is_balanced = 100 * problem.outputs >= kCpuBusyMinPercent * threads * busiest;
  plan.splits = repays_split && !is_balanced ? threads : 1;
  if (plan.splits > 1) plan.tile_width = whole_width;
}

}  // namespace

ReducePlan plan_reduce(const ReduceProblem& problem, std::string_view forced) {
  const bool is_product = problem.reduction == Reduction::Prod;
  const bool forces_split = forced.starts_with("split_");
  if (forces_split) forced.remove_prefix(forced.find('_') + 1);
  const bool is_forced = forced == "rows" || forced == "columns";

  ReducePlan plan{};
  const bool long_runs = problem.is_along_rows() &&
                         problem.reduced[0].size >=
                             (has_cheap_rows(problem) ? kCpuCheapRowsMinTerms : kCpuRowsMinTerms);
  plan.along_rows = is_forced ? forced == "rows" : long_runs;
  if (!long_runs && !is_product) plan.run_axis = longest_axis(problem.reduced);
  if (problem.kept[0].size < kCpuRowsMinTerms &&
      problem.kept[0].size * problem.terms < kCpuTileMinElements) {
    plan.tile_axis = longest_axis(problem.kept);
  }

  plan.threads = workers_for(work_of(problem), thread_count());
  share_among_threads(problem, is_product ? kProductTileWidth : kMaxTileWidth, plan);
  if (is_forced) {
    plan.splits = forces_split ? lesser<int64_t>(greater(plan.threads, 3), problem.terms) : 1;
  }

  const bool split = plan.splits > 1;
  const char* rows = split ? "split_rows" : "rows";
  const char* columns = split ? "split_columns" : "columns";
  const int64_t partials = split ? plan.splits * problem.outputs : 0;
  plan.summary = {is_product        ? "product_tree"
                  : plan.along_rows ? rows
                                    : columns,
                  split ? 2 : 1, partials * kMaxLaneBytes};
  return plan;
}

}  // namespace torchops::cpu
