#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/reduce/reduce.h"
#include "cpu/reduce/strategies.h"
#include "cpu/reduce/thresholds.h"
#include "cpu/reduce/tiles.h"

namespace torchops::cpu {
namespace {

using thresholds::kCpuRowsMinTerms;

// Cutoffs. No measurement is recorded for them.

// In place of kCpuRowsMinTerms where merging lanes is cheap (sums that are not in float64) or not
// needed (the position of an extreme among 64-bit integers).
constexpr int64_t kCpuCheapRowsMinTerms = 6;
// Finishing an output costs about as much as adding this many terms.
constexpr int64_t kCpuWorkPerOutput = 8;
// Fewer elements do not repay setting up a tile, so tiles then follow the longest kept axis.
constexpr int64_t kCpuTileMinElements = 512;
// With this many tiles each, threads are balanced well enough without splitting any.
constexpr int64_t kCpuTilesPerThread = 8;
// Narrower strips of long columns are read too slowly, so their terms are split instead.
constexpr int64_t kCpuColumnsMinWidth = 256;
// Terms are split only if whole tiles would keep the threads less busy than this.
constexpr int64_t kCpuBusyMinPercent = 80;
// A shorter piece of a row does not repay the merge that follows.
constexpr int64_t kCpuSplitRowMinTerms = 1024;

struct Strategy {
  std::string_view name;
  bool along_rows, split;
  bool multiplies;  // Products have one strategy, which runs nothing else.
};

constexpr std::array<Strategy, 5> kStrategies{{
    {"rows", true, false, false},
    {"split_rows", true, true, false},
    {"columns", false, false, false},
    {"split_columns", false, true, false},
    {"product_tree", false, false, true},
}};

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

StrategyList reduce_strategies() { return list_names(kStrategies); }

ReducePlan plan_reduce(const ReduceProblem& problem, std::string_view forced) {
  const bool is_product = problem.reduction == Reduction::Prod;
  // A product keeps its name, but its tiles follow a forced strategy too.
  const auto* const named = std::ranges::find(kStrategies, forced, &Strategy::name);
  const bool is_forced = named != kStrategies.end() && !named->multiplies;

  ReducePlan plan{};
  const bool long_runs = problem.is_along_rows() &&
                         problem.reduced[0].size >=
                             (has_cheap_rows(problem) ? kCpuCheapRowsMinTerms : kCpuRowsMinTerms);
  plan.along_rows = is_forced ? named->along_rows : long_runs;
  if (!long_runs && !is_product) plan.run_axis = longest_axis(problem.reduced);
  if (problem.kept[0].size < kCpuRowsMinTerms &&
      problem.kept[0].size * problem.terms < kCpuTileMinElements) {
    plan.tile_axis = longest_axis(problem.kept);
  }

  plan.threads = workers_for(work_of(problem), thread_count());
  share_among_threads(problem, is_product ? kProductTileWidth : kMaxTileWidth, plan);
  if (is_forced) {
    plan.splits = named->split ? lesser<int64_t>(greater(plan.threads, 3), problem.terms) : 1;
  }

  const bool split = plan.splits > 1;
  const auto* const strategy = std::ranges::find_if(kStrategies, [&](const Strategy& candidate) {
    if (is_product || candidate.multiplies) return is_product && candidate.multiplies;
    return candidate.along_rows == plan.along_rows && candidate.split == split;
  });
  const int64_t partials = split ? plan.splits * problem.outputs : 0;
  plan.summary = {strategy->name, split ? 2 : 1, partials * kMaxLaneBytes};
  return plan;
}

}  // namespace torchops::cpu
