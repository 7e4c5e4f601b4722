#include <algorithm>

#include "core/thresholds.h"
#include "cpu/reduce.h"
#include "cpu/reduce_tiles.h"

namespace torchops::cpu {
namespace {

using namespace thresholds;

int longest_axis(const Axes& axes) {
  const Axis* longest =
      std::ranges::max_element(axes.axes, axes.axes + axes.count, {}, &Axis::size);
  return static_cast<int>(longest - axes.axes);
}

}  // namespace

ReducePlan plan_reduce(const ReduceProblem& problem, std::string_view forced) {
  const bool is_product = problem.reduction == Reduction::Prod;
  const bool forces_split = forced.starts_with("split_");
  if (forces_split) forced.remove_prefix(forced.find('_') + 1);
  const bool is_forced = forced == "rows" || forced == "columns";

  ReducePlan plan{};
  const bool cheap_merge = is_sum(problem.reduction) && problem.out_type != DType::Float64;
  const bool long_runs =
      problem.is_along_rows() &&
      problem.reduced[0].size >= (cheap_merge ? kCpuSumRowsMinTerms : kCpuRowsMinTerms);
  plan.along_rows = is_forced ? forced == "rows" : long_runs;
  if (!long_runs && !is_product) plan.run_axis = longest_axis(problem.reduced);
  if (problem.kept[0].size < kCpuRowsMinTerms &&
      problem.kept[0].size * problem.terms < kCpuTileMinElements) {
    plan.tile_axis = longest_axis(problem.kept);
  }

  const int64_t threads =
      std::clamp<int64_t>(problem.outputs * problem.terms / kThreadMinElements, 1, thread_count());
  const int64_t line = problem.kept[plan.tile_axis].size;
  const int64_t widest = is_product ? kProductTileWidth : kMaxTileWidth;
  // Rows lose nothing in narrow tiles, so they are cut before their terms are.
  const int64_t tiles_per_line = greater(
      ceil_div(line, widest), plan.along_rows && threads > 1 ? threads * kCpuTilesPerThread : 1);
  plan.tile_width = ceil_div(line, tiles_per_line);
  const int64_t tiles = problem.outputs / line * ceil_div(line, plan.tile_width);
  const bool few_tiles = tiles < threads * kCpuTilesPerThread && tiles % threads != 0 &&
                         problem.terms >= threads * kCpuRowsMinTerms;
  plan.splits = few_tiles ? threads : 1;
  if (is_forced)
    plan.splits = forces_split ? lesser(greater<int64_t>(threads, 3), problem.terms) : 1;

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
