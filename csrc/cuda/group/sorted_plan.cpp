#include "cuda/group/sorted_plan.h"

#include "cuda/group/group_plan.h"

namespace torchops {
namespace {

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// One thread reduces a run of sorted scalars, so longer runs leave most of its warp idle.
constexpr int64_t kRunsMaxUpdatesPerKey = 4;

// How CUB's radix sort divides its work. Only the count of launches depends on these.
constexpr int64_t kCubSingleTileItems = int64_t{256} * 19;
constexpr int64_t kCubWideSingleTileItems = int64_t{256} * 9;
constexpr int64_t kCubPortionItems = 1 << 28;
constexpr int kCubPassBits = 8;

int launches_of(const ScatterProblem& problem, const SortedPlan& plan, DeviceLimits limits) {
  const int bits = bit_width(problem.index.keys() - 1);
  int launches = 1 + sort_launches(problem.index, bits);  // The first clears the scratch.
  if (problem.source_limit > 0) launches += 1;
  // With nothing to sort by, CUB copies the keys and the payloads that it may not overwrite.
  if (bits == 0 && sorts_from_source(problem, plan)) launches += 2;
  launches += !plan.segments.sparse && finds_offsets_in_two_steps(problem.index, limits) ? 2 : 1;
  if (!plan.reduces_runs) launches += enlist_launches(plan.segments);
  return launches + segment_launches(problem, plan.segments);
}

}  // namespace

SortLayout plan_sort(const ScatterIndex& index, ScratchLayout& scratch) {
  SortLayout sort{};
  sort.wide = needs_wide_groups(index);
  sort.array_bytes = round_up(index.updates() * (sort.wide ? 8 : 4), ScratchLayout::kAlignment);
  sort.arrays_at = scratch.add(4 * sort.array_bytes);
  // CUB needs its histograms and 1 KB for each tile, which has over 1,024 items. Asking it would
  // take a device; it refuses a buffer that is too small.
  sort.work_bytes = index.updates() + (64 << 10);
  sort.work_at = scratch.add(sort.work_bytes);
  return sort;
}

int sort_launches(const ScatterIndex& index, int bits) {
  if (bits == 0) return 1;
  if (index.updates() <= (needs_wide_groups(index) ? kCubWideSingleTileItems : kCubSingleTileItems))
    return 2;
  // Two fills, a histogram and its scan; then a fill and a kernel for each pass over each portion.
  const int64_t passes = ceil_div(bits, kCubPassBits) * ceil_div(index.updates(), kCubPortionItems);
  return static_cast<int>(1 + 4 + 2 * passes);
}

bool sorts_from_source(const ScatterProblem& problem, const SortedPlan& plan) {
  return plan.reduces_runs && size_of(problem.dtype) == kInt32Bytes && problem.src.row_stride == 1;
}

bool finds_offsets_in_two_steps(const ScatterIndex& index, DeviceLimits limits) {
  return index.keys() > int64_t{limits.multiprocessors} * limits.threads_per_multiprocessor;
}

SortLayout plan_grouping(const ScatterIndex& index) {
  ScratchLayout scratch;
  return plan_sort(index, scratch);
}

int64_t grouping_scratch_bytes(const ScatterIndex& index) {
  const SortLayout sort = plan_grouping(index);
  return sort.work_at + sort.work_bytes;
}

MaybePlanned<SortedPlan> plan_sorted(const ScatterProblem& problem, DeviceLimits limits,
                                     When /*when*/) {
  const ScatterIndex& index = problem.index;
  SortedPlan plan{};
  plan.reduces_runs = combine_of(problem) != Combine::Product && can_carry_values(problem) &&
                      !needs_wide_groups(index) &&
                      index.updates() <= kRunsMaxUpdatesPerKey * index.keys();
  const bool sparse = plan.reduces_runs || is_sparse_once_sorted(problem);
  const int64_t groups = sparse ? index.updates() : index.keys();
  ScratchLayout scratch;
  plan.segments = plan_segments(problem, limits, sparse, groups, scratch);
  plan.sort = plan_sort(index, scratch);
  const int word_bytes = plan.sort.wide ? 8 : 4;
  plan.carries_values = can_carry_values(problem) && size_of(problem.dtype) <= word_bytes;
  plan.bounds_at =
      scratch.add((sparse && !plan.reduces_runs ? 2 * groups : groups + 1) * word_bytes);
  return {{plan, launches_of(problem, plan, limits), scratch.bytes()}};
}

}  // namespace torchops
