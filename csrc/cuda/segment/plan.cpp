#include "cuda/segment/plan.h"

#include <algorithm>
#include <bit>

#include "core/problem/term_source.h"
#include "cuda/segment/scalar_groups.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// One thread walks a short group, so the limit grows with the time that the whole call takes.
constexpr int64_t kMinShortRows = 32;
constexpr int64_t kMaxShortRows = 256;
// With this fraction of the device's threads, short groups keep memory busy.
constexpr int64_t kShortMinOccupancyDivisor = 3;
// A block's share of a long group, for each of its threads: enough to repay merging. Less in a
// small call, which waits for its longest thread, and more where the partial sums would not fit.
constexpr int64_t kMinChunkRowsPerThread = 16;
constexpr int64_t kChunkRowsPerThread = 64;
constexpr int64_t kMaxChunkRowsPerThread = 256;
// Partial sums may take this much scratch, or as much as the order of the updates.
constexpr int64_t kPartialBytes = 512 << 10;
// With fewer updates, a block redoes any unproved sum alone, which saves a launch.
constexpr int64_t kRedoMinUpdates = 1 << 15;
// Rows that are not aligned are read several columns to a thread from here. Narrower ones would
// waste most of each sector, and fewer would leave multiprocessors idle.
constexpr int64_t kSpacedMinWidth = 24;
constexpr int64_t kSpacedMinElements = 1 << 19;
// A warp shares the loads of scalar groups whose average length is in this range. Shorter ones lie
// side by side anyway, and longer ones would leave most lanes nothing to add.
constexpr int64_t kByWarpMinTerms = 2;
constexpr int64_t kByWarpMaxTerms = 64;

bool offsets_fit_32_bits(const ScatterProblem& problem) {
  const int64_t stride = std::max(
      {problem.src.row_stride, problem.self.row_stride, problem.out.row_stride, problem.width});
  return !needs_wide_groups(problem.index) && stride < INT32_MAX / size_of(problem.dtype);
}

bool spacing_pays(const ScatterProblem& problem) {
  if (problem.computed != nullptr) return false;  // Their kernels have no spaced columns.
  const int64_t stride =
      std::max({problem.src.column_stride, problem.self.column_stride, problem.out.column_stride});
  return combine_of(problem) == Combine::FloatSum && offsets_fit_32_bits(problem) &&
         stride < INT32_MAX / size_of(problem.dtype) && problem.width >= kSpacedMinWidth &&
         std::max(problem.index.updates(), problem.in_place ? 0 : problem.index.keys()) >=
             kSpacedMinElements / problem.width;
}

}  // namespace

bool has_aligned_vectors(const ScatterProblem& problem) {
  if (combine_of(problem) == Combine::Product || !offsets_fit_32_bits(problem)) return false;
  if (problem.computed != nullptr && !problem.computed->has_aligned_vectors) return false;
  const int element_bytes = size_of(problem.dtype);
  const int vector = full_vector(element_bytes);
  const auto is_aligned = [&](const Rows& rows) {
    return rows.data == nullptr ||
           (rows.column_stride == 1 && rows.row_stride % vector == 0 &&
            std::bit_cast<intptr_t>(rows.data) % (int64_t{vector} * element_bytes) == 0);
  };
  return problem.width % vector == 0 && is_aligned(problem.src) && is_aligned(problem.self) &&
         is_aligned(problem.out);
}

SegmentPlan plan_segments(const ScatterProblem& problem, DeviceLimits limits, bool sparse,
                          int64_t groups, ScratchLayout& scratch, int64_t min_partials_bytes) {
  const int64_t updates = problem.index.updates();
  const Combine combine = combine_of(problem);
  SegmentPlan plan{};
  plan.sparse = sparse;
  plan.groups = groups;
  plan.fits_32_bits = offsets_fit_32_bits(problem);
  plan.vector = 1;
  if (has_aligned_vectors(problem)) {
    plan.vector = full_vector(size_of(problem.dtype));
  } else if (spacing_pays(problem)) {
    plan.vector = spaced_vector(size_of(problem.dtype));
    plan.spaced = true;
  }
  const int64_t vectors = plan.vectors = ceil_div(problem.width, plan.vector);
  const int64_t state_bytes =
      partial_bytes(combine == Combine::FloatSum && problem.dtype == DType::Float64);

  // A group of n > chunk_rows rows has fewer than 2n / chunk_rows chunks.
  const int64_t budget = std::max(kPartialBytes, updates * int64_t{sizeof(int32_t)});
  const int64_t affordable_rows = ceil_div(2 * updates * problem.width * state_bytes, budget);
  int lanes = std::min(kWarp, kMaxTileColumns / plan.vector);
  while (lanes / 2 >= vectors) lanes /= 2;
  while (lanes > 8 && affordable_rows * lanes > kMaxChunkRowsPerThread * kSegmentThreads)
    lanes /= 2;
  const int64_t row_lanes = kSegmentThreads / lanes;
  plan.tile_lanes = lanes;
  plan.tiles = ceil_div(vectors, lanes);
  const int64_t resident = int64_t{limits.multiprocessors} * limits.threads_per_multiprocessor;
  const int64_t rows_per_thread = updates * vectors / resident;
  const int64_t chunk_rows_per_thread =
      std::clamp(rows_per_thread, kMinChunkRowsPerThread, kChunkRowsPerThread);
  plan.chunk_rows = combine == Combine::Product
                        ? updates
                        : std::max(chunk_rows_per_thread * row_lanes, affordable_rows);

  // Groups of about the average length stay short, unless they can keep a whole block busy and a
  // thread for each would leave much of the device idle.
  const bool fills_device = groups * vectors * kShortMinOccupancyDivisor >= resident;
  const int64_t typical_rows =
      std::min(fills_device ? kMaxShortRows : 2 * row_lanes, 2 * updates / groups);
  plan.short_rows =
      std::clamp(std::max(rows_per_thread, typical_rows), kMinShortRows, kMaxShortRows);

  // Whole waves of blocks, with as many rounds as they can take.
  const bool has_large_states = combine == Combine::FloatSum || combine == Combine::Pick;
  const int64_t wave =
      int64_t{limits.multiprocessors} *
      segment_blocks_per_multiprocessor(has_large_states ? state_bytes * plan.vector : 0);
  const int64_t block_rounds = ceil_div(groups * vectors, kSegmentThreads);
  const int64_t rounds = combine == Combine::Product ? 1 : max_segment_rounds(plan.vector);
  plan.short_blocks = std::min(block_rounds, round_up(ceil_div(block_rounds, rounds), wave));

  const int64_t partials = updates > plan.chunk_rows ? 2 * updates / plan.chunk_rows : 0;
  const int64_t tasks = updates / (plan.short_rows + 1) + partials;
  plan.long_blocks = static_cast<int>(std::min(tasks * plan.tiles, wave));
  // Blocks do both kinds of work unless there is room for all at once.
  plan.first_short_block = combine == Combine::Product
                               ? plan.long_blocks
                               : std::clamp<int64_t>(wave - plan.short_blocks, 0, plan.long_blocks);
  plan.redoes = combine == Combine::FloatSum && partials > 0 && updates >= kRedoMinUpdates &&
                updates * problem.width > resident * kChunkRowsPerThread;

  scratch.add(ScratchLayout::kAlignment);
  plan.arrivals_at = scratch.add(partials * plan.tiles * int64_t{sizeof(int32_t)});
  plan.cleared_bytes = scratch.bytes();
  plan.tasks_at = scratch.add(tasks * kLongTaskBytes);
  plan.partials_at = scratch.add(
      std::max(min_partials_bytes, partials * plan.tiles * lanes * plan.vector * state_bytes));
  return plan;
}

int segment_launches(const ScatterProblem& problem, const SegmentPlan& plan) {
  return 1 + (plan.redoes ? 1 : 0) + (plan.sparse ? copy_launches(problem) : 0);
}

bool sums_scalars_by_warp(const ScatterProblem& problem, const SegmentPlan& plan) {
  const int64_t terms = problem.index.updates() / plan.groups;
  // It writes before it has checked every source row, and leaves a failure to the long blocks.
  return combine_of(problem) == Combine::FloatSum && problem.width == 1 &&
         problem.computed == nullptr && !problem.groups.order && !problem.in_place &&
         plan.fits_32_bits && plan.long_blocks > 0 && terms >= kByWarpMinTerms &&
         terms <= kByWarpMaxTerms;
}

MaybePlanned<SegmentPlan> plan_grouped(const ScatterProblem& problem, DeviceLimits limits,
                                       When /*when*/) {
  ScratchLayout scratch;
  const SegmentPlan plan = plan_segments(problem, limits, false, problem.index.keys(), scratch);
  const int before = 1 + (sums_scalars_by_warp(problem, plan) ? 1 : 0);
  return {{plan, before + segment_launches(problem, plan), scratch.bytes()}};
}

}  // namespace torchops
