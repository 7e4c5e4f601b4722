// Plans for the strategies that group the updates by key and then reduce each group.
#include <algorithm>

#include "core/problem/thresholds.h"
#include "cuda/scatter/geometry.h"
#include "cuda/segment/plan.h"

namespace torchops {
namespace {

using namespace geometry;
using namespace thresholds;

bool is_sparse(const ScatterProblem& problem) {
  // A segment reduction moves whole rows, which is slow where the target is stored by columns.
  const bool by_columns = problem.width > 1 && problem.out.column_stride > problem.out.row_stride;
  const int64_t keys_per_update = problem.in_place ? kSparseKeysPerUpdateInPlace
                                  : by_columns     ? 1
                                                   : kSparseKeysPerUpdate;
  return problem.positions == nullptr &&
         problem.index.keys() > keys_per_update * problem.index.updates();
}

// Whether the sort can move the updates themselves, in place of their numbers.
bool can_carry_values(const ScatterProblem& problem) {
  return problem.width == 1 && !problem.source_rows && problem.weights == nullptr &&
         combine_of(problem) != Combine::Pick;
}

// Without a hash table, leaving out the empty keys costs only the copy of a new target. That is
// cheaper than reducing them, unless their rows move as vectors.
bool is_sparse_once_sorted(const ScatterProblem& problem) {
  return is_sparse(problem) || (problem.positions == nullptr && !has_aligned_vectors(problem) &&
                                problem.index.keys() > problem.index.updates());
}

int64_t hash_entries_for(int64_t updates) {
  return std::max({updates * 5 / 2, std::min(updates * 6, kRoomyHashEntries),
                   std::min(updates * 16, kRoomiestHashEntries)});
}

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

}  // namespace

std::optional<ScatterPlan> plan_counted(const ScatterProblem& problem, DeviceLimits limits) {
  const int64_t updates = problem.index.updates();
  const bool sparse = is_sparse(problem);
  const int64_t groups = sparse ? updates : problem.index.keys();
  if (combine_of(problem) == Combine::Product || std::max(updates, groups) >= INT32_MAX / 4) {
    return std::nullopt;
  }
  constexpr int64_t kWord = sizeof(int32_t);
  ScratchLayout scratch;
  CountedPlan plan{};
  // The ranks are finished with before the first partial is written, and the hash table before the
  // order, so each pair shares its memory.
  plan.segments = plan_segments(problem, limits, sparse, groups, scratch, updates * 2 * kWord);
  plan.ranks_at = plan.segments.partials_at;
  plan.hash_entries = sparse ? static_cast<int>(hash_entries_for(updates)) : 0;
  plan.order_at = scratch.add(std::max<int64_t>(updates, plan.hash_entries) * kWord);
  plan.hash_at = plan.order_at;
  plan.keys_at =
      scratch.add(sparse ? groups * (needs_wide_groups(problem.index) ? 2 : 1) * kWord : 0);
  plan.begin_at = scratch.add(groups * kWord);
  plan.end_at = scratch.add(groups * kWord);
  plan.counts_locally = !sparse && groups <= kCountedMaxLocalKeys;
  plan.shared_bytes = static_cast<int>(plan.counts_locally ? groups * kWord : 0);
  // Small blocks spread a short call's waits on memory over more multiprocessors.
  const int64_t items = std::max(updates, groups);
  const int64_t most_small_blocks = int64_t{2} * limits.multiprocessors;
  const bool has_small_blocks =
      items > kCountThreads && items <= most_small_blocks * kFewCountThreads;
  plan.threads = has_small_blocks ? kFewCountThreads : kCountThreads;
  plan.blocks =
      static_cast<int>(std::min(ceil_div(items, plan.threads),
                                has_small_blocks ? most_small_blocks : limits.multiprocessors));

  const int64_t block_entries =
      sparse ? std::max(2 * updates, std::min<int64_t>(4 * updates, 4096)) : groups;
  const int64_t block_bytes = block_entries * (sparse ? 2 : 1) * kWord;
  if (items <= kCountedMaxBlockItems && !needs_wide_groups(problem.index) &&
      block_bytes <= limits.shared_bytes_per_block - kReservedSharedBytes) {
    plan.block_entries = static_cast<int>(block_entries);
    plan.shared_bytes = static_cast<int>(block_bytes);
  }
  return ScatterPlan{{"counted", 1 + segment_launches(problem, plan.segments), scratch.bytes()},
                     plan};
}

std::optional<ScatterPlan> plan_binned(const ScatterProblem& problem, DeviceLimits limits) {
  constexpr int64_t kWord = sizeof(int32_t);
  const int64_t updates = problem.index.updates();
  const int64_t keys = problem.index.keys();
  const int64_t free_bytes = limits.shared_bytes_per_block - kReservedSharedBytes - kWaitingBytes;
  const int64_t max_lines = std::min<int64_t>(free_bytes / kWord, kMaxTileCells) / kWarp;
  if (combine_of(problem) == Combine::Product || updates >= INT32_MAX / 2 ||
      keys > max_lines * kWarp * kMaxTiles) {
    return std::nullopt;
  }
  const bool sparse =
      is_sparse_once_sorted(problem) || (problem.in_place && problem.positions == nullptr);
  const int64_t groups = sparse ? std::min(keys, updates) : keys;
  ScratchLayout scratch;
  BinnedPlan plan{};
  plan.segments = plan_segments(problem, limits, sparse, groups, scratch);

  // Enough tiles for each to hold its cursors and, with a little to spare, its updates.
  const bool carries_values = can_carry_values(problem) && has_near_rows(problem);
  const int64_t placed_bytes = carries_values ? size_of(problem.dtype) : kWord;
  const int64_t tiles =
      std::max(ceil_div(keys, max_lines * kWarp),
               ceil_div(keys * kWord + updates * placed_bytes * 17 / 16, free_bytes));
  ChunkPlan& chunks = plan.chunks;
  chunks = plan_chunks(problem, 1, !carries_values, tiles, limits);
  plan.staged =
      static_cast<int>(std::min(updates, (free_bytes - chunks.tile_cells * kWord) / placed_bytes));
  plan.shared_bytes =
      static_cast<int>(kWaitingBytes + chunks.tile_cells * kWord + plan.staged * placed_bytes);

  // There are fewer heavy tiles than blocks.
  plan.blocks = limits.multiprocessors;
  chunks.heavy_elements = std::max({chunks.heavy_elements, kBinnedMinHeavyUpdates,
                                    static_cast<int>(ceil_div(updates, plan.blocks))});
  chunks.split_elements = chunks.heavy_elements;
  const int64_t pool_tiles = std::min<int64_t>(updates / chunks.heavy_elements, chunks.tiles);

  add_chunk_scratch(problem, chunks, scratch);
  plan.pool_at = scratch.add(pool_tiles * chunks.tile_cells * kWord);
  plan.keys_at = scratch.add(groups * kWord);
  plan.offsets_at = scratch.add((groups + 1) * kWord);
  plan.placed_at = scratch.add(updates * placed_bytes);
  return ScatterPlan{{"binned", 2 + segment_launches(problem, plan.segments), scratch.bytes()},
                     plan};
}

ScatterPlan plan_sorted(const ScatterProblem& problem, DeviceLimits limits) {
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
  // Clearing, keys, bounds and long groups; the sort's histogram, scan and a pass for each byte.
  const int launches =
      (plan.reduces_runs ? 6 : 7) + static_cast<int>(ceil_div(bit_width(index.keys() - 1), 8));
  return {{"sorted", launches + segment_launches(problem, plan.segments), scratch.bytes()}, plan};
}

ScatterPlan plan_grouped(const ScatterProblem& problem, DeviceLimits limits) {
  ScratchLayout scratch;
  const SegmentPlan plan = plan_segments(problem, limits, false, problem.index.keys(), scratch);
  return {{"grouped", 2 + segment_launches(problem, plan), scratch.bytes()}, plan};
}

TakePlan plan_take(const TakeProblem& problem, std::string_view forced) {
  const ScatterIndex& index = problem.index;
  const int64_t row_bytes = problem.width * size_of(problem.dtype);
  const bool ordering_pays =
      row_bytes >= kOrderedTakeMinRowBytes && problem.table.row_stride != 0 &&
      problem.table.column_stride == 1 && index.updates() >= kOrderedTakeMinUpdates &&
      index.updates() >= kOrderedTakeMinUpdatesPerKey * index.keys() &&
      index.keys() * std::min<int64_t>(row_bytes, kTakeStripBytes) >= kOrderedTakeMinTableBytes;
  if (needs_wide_groups(index) || !(ordering_pays || forced == "sorted")) {
    return {{"take", 1, 0}, {}};
  }
  ScratchLayout scratch;
  scratch.add(sizeof(int32_t));
  const SortLayout sort = plan_sort(index, scratch);
  // Clearing, keys and the copy; the sort's histogram, scan and one pass.
  return {{"take", 6, scratch.bytes()}, sort};
}

SortLayout plan_grouping(const ScatterIndex& index) {
  ScratchLayout scratch;
  return plan_sort(index, scratch);
}

int64_t grouping_scratch_bytes(const ScatterIndex& index) {
  const SortLayout sort = plan_grouping(index);
  return sort.work_at + sort.work_bytes;
}

}  // namespace torchops
