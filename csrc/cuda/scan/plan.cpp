#include "cuda/scan/plan.h"

#include <algorithm>

namespace torchops {
namespace {

// So many neighbouring lines fill a sector, so that a thread can take one on its own.
constexpr int64_t kColumnsMinInner = 8;
// A team's steps wait for each other. Up to here that takes less than the launches of a split.
constexpr int64_t kUnsplitMaxSteps = 24;
// A shorter chunk does not repay its exact total. A longer one is slow to redo, and leaves a ragged
// last wave.
constexpr int64_t kChunkMinSteps = 4;
constexpr int64_t kChunkMaxSteps = 16;
// A thread's own chunk has a total for so few terms only if the device would idle otherwise.
constexpr int64_t kColumnChunkMinSteps = 8;
// Lines that give this share of the device's threads work are not worth reading twice.
constexpr int64_t kBusyMinPercent = 20;
// Positions within a chunk are ints.
constexpr int64_t kMaxChunkLength = 1 << 30;
// The totals never take more.
constexpr int64_t kMaxTotalsBytes = 24 << 20;

// A floating-point total has the limbs of an ExactSum, and a count for each infinity.
int words_of_total(DType type) {
  if (!is_floating(type)) return 1;
  return visit_float(type, []<typename T>(T) { return ExactSum<T>::kLimbs + 2; });
}

}  // namespace

ScanPlan plan_scan(const ScanProblem& problem, DeviceLimits limits, std::string_view forced) {
  const int items = scan_items(size_of(problem.dtype));
  const bool forces_rows = forced == "rows" || forced == "split_rows";
  const bool forces_columns = forced == "columns" || forced == "split_columns";
  const bool by_columns = forces_columns || (!forces_rows && problem.inner >= kColumnsMinInner);
  ScanPlan plan{};
  if (!by_columns) plan.lane_bits = std::min(bit_width((problem.length - 1) / items), kWarpBits);
  const int64_t step = int64_t{items} << plan.lane_bits;
  const int64_t steps = ceil_div(problem.length, step);
  const int64_t threads = problem.count() << plan.lane_bits;
  const int64_t resident = int64_t{limits.multiprocessors} * limits.threads_per_multiprocessor;

  int64_t chunk_steps = steps;
  if (forces_rows || forces_columns) {
    if (forced.starts_with("split_")) chunk_steps = 2;
  } else if (steps > kUnsplitMaxSteps && 100 * threads < kBusyMinPercent * resident) {
    // Half of the device's threads can be resident, at the registers that the kernel takes.
    const int64_t one_wave = ceil_div(2 * steps * threads, resident);
    chunk_steps = by_columns ? std::max(one_wave, kColumnChunkMinSteps)
                             : std::clamp(one_wave, kChunkMinSteps, kChunkMaxSteps);
  }
  plan.words = words_of_total(problem.dtype);
  const int64_t bytes_per_chunk = problem.count() * plan.words * int64_t{sizeof(int64_t)};
  chunk_steps = std::max(chunk_steps, ceil_div(steps, kMaxTotalsBytes / bytes_per_chunk + 1));
  chunk_steps = std::min(chunk_steps, kMaxChunkLength / step);
  plan.chunk_length = chunk_steps * step;
  plan.chunks = ceil_div(steps, chunk_steps);
  if (plan.chunks == 1) {
    plan.summary = {by_columns ? "columns" : "rows", 1, 0};
    return plan;
  }
  plan.totals_bytes = round_up((plan.chunks - 1) * bytes_per_chunk, 256);
  const PlanSummary of_totals =
      plan_scan(scan_of_totals(problem, plan, nullptr), limits, {}).summary;
  plan.summary = {by_columns ? "split_columns" : "split_rows", 2 + of_totals.launches,
                  plan.totals_bytes + of_totals.scratch_bytes};
  return plan;
}

ScanProblem scan_of_totals(const ScanProblem& problem, const ScanPlan& plan, void* totals) {
  return {{.dtype = DType::Int64,
           .in = totals,
           .outer = problem.count() * plan.words,
           .length = plan.chunks - 1,
           .outer_stride = plan.chunks - 1},
          totals};
}

}  // namespace torchops
