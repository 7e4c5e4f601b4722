#include "cuda/group/binned_plan.h"

#include <algorithm>

#include "cuda/group/group_plan.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// `binned` looks at every key's counter, and the radix sort does not.
constexpr int64_t kBinnedMaxKeysPerUpdate = 32;
// Splitting a tile takes three barriers, which a smaller one does not repay.
constexpr int kBinnedMinHeavyUpdates = 1 << 14;

}  // namespace

MaybePlanned<BinnedPlan> plan_binned(const ScatterProblem& problem, DeviceLimits limits,
                                     When when) {
  const int64_t updates = problem.index.updates();
  const int64_t keys = problem.index.keys();
  if (when == When::Fastest && keys > kBinnedMaxKeysPerUpdate * updates) return std::nullopt;
  const int64_t free_bytes = limits.shared_bytes_per_block - kReservedSharedBytes - kWaitingBytes;
  const int64_t max_lines = std::min<int64_t>(free_bytes / kInt32Bytes, kMaxTileCells) / kWarp;
  if (updates >= INT32_MAX / 2 || keys > max_lines * kWarp * kMaxTiles) {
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
  const int64_t placed_bytes = carries_values ? size_of(problem.dtype) : kInt32Bytes;
  const int64_t tiles =
      std::max(ceil_div(keys, max_lines * kWarp),
               ceil_div(keys * kInt32Bytes + updates * placed_bytes * 17 / 16, free_bytes));
  ChunkPlan& chunks = plan.chunks;
  chunks = plan_chunks(problem, 1, !carries_values, tiles, limits);
  plan.staged = static_cast<int>(
      std::min(updates, (free_bytes - chunks.tile_cells * kInt32Bytes) / placed_bytes));
  plan.shared_bytes = static_cast<int>(kWaitingBytes + chunks.tile_cells * kInt32Bytes +
                                       plan.staged * placed_bytes);

  // There are fewer heavy tiles than blocks.
  plan.blocks = limits.multiprocessors;
  chunks.heavy_elements = std::max({chunks.heavy_elements, kBinnedMinHeavyUpdates,
                                    static_cast<int>(ceil_div(updates, plan.blocks))});
  chunks.split_elements = chunks.heavy_elements;
  const int64_t pool_tiles = std::min<int64_t>(updates / chunks.heavy_elements, chunks.tiles);

  add_chunk_scratch(problem, chunks, scratch);
  plan.pool_at = scratch.add(pool_tiles * chunks.tile_cells * kInt32Bytes);
  plan.keys_at = scratch.add(groups * kInt32Bytes);
  plan.offsets_at = scratch.add((groups + 1) * kInt32Bytes);
  plan.placed_at = scratch.add(updates * placed_bytes);
  return {{plan, 2 + segment_launches(problem, plan.segments), scratch.bytes(), plan.shared_bytes}};
}

}  // namespace torchops
