#include "cuda/scatter/owned_plan.h"

#include <algorithm>

#include "cuda/scatter/atomic_plan.h"
#include "cuda/scatter/cell_size.h"
#include "cuda/scatter/table_plan.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// Up to here, every block reading the whole index costs less than a second launch.
constexpr int64_t kOwnedMaxScannedUpdates = 32768;
// The limit is lower where finding an update's row takes divisions.
constexpr int64_t kOwnedMaxScannedUpdatesOfRows = 16384;
// A skewed index leaves most updates to the few blocks that own the busy slot. The limit is lower
// where that costs most (one block takes a whole row) or is easily avoided (`atomic` can run).
constexpr int64_t kOwnedMaxContestedUpdates = 20480;
// Integer cells are small, so many fit in two waves; but `atomic` need not visit them.
constexpr int64_t kOwnedMaxIntegerOutputs = 1 << 20;
// A segment reduction reads more elements than this faster.
constexpr int64_t kOwnedMaxElements = 1 << 23;
// A table costs the same for an empty cell as for a full one; more rounds of them lose to a segment
// reduction.
constexpr int64_t kOwnedMaxWaves = 2;
// Tiles this narrow still fill a 32-byte sector with float32, and spread a hot row over blocks.
constexpr int64_t kOwnedTileColumns = 8;
// A row of a per-element index is read once for each tile that it spans.
constexpr int64_t kOwnedMaxTilesPerRow = 4;
// Fewer rows leave most multiprocessors idle.
constexpr int64_t kOwnedMinRows = 32;
// A table visits every output, which a segment reduction need not.
constexpr int64_t kOwnedMaxKeysPerUpdate = 16;
// Longer rows of a full index are quicker in `table`, whose replicas spread a busy slot.
constexpr int64_t kOwnedMaxRowUpdates = 4096;

bool one_launch_pays(const ScatterProblem& problem, const OwnedPlan& plan, DeviceLimits limits) {
  const bool has_atomic = plan_atomic(problem, limits, When::Possible).has_value();
  if (has_atomic && (problem.in_place || outputs_of(problem) > kOwnedMaxIntegerOutputs))
    return false;
  const bool is_narrow = problem.width > 1 && plan.column_tiles == 1;
  return plan.scans_all &&
         plan.key_tiles * plan.column_tiles <= kOwnedMaxWaves * limits.multiprocessors &&
         elements_of(problem) <= kOwnedMaxElements &&
         (!(is_narrow || has_atomic) || problem.index.updates() <= kOwnedMaxContestedUpdates);
}

bool owning_rows_pays(const ScatterProblem& problem, const OwnedPlan& plan, DeviceLimits limits) {
  const ScatterIndex& index = problem.index;
  return !plan.scans_all && problem.width == 1 && index.outer >= kOwnedMinRows &&
         index.slots * index.inner <= kOwnedMaxTilesPerRow * plan.tile_keys &&
         index.keys() <= kOwnedMaxKeysPerUpdate * index.updates() &&
         !plan_atomic(problem, limits, When::Fastest) &&
         (index.length * index.inner <= kOwnedMaxRowUpdates ||
          !plan_table(problem, limits, When::Fastest));
}

}  // namespace

MaybePlanned<OwnedPlan> plan_owned(const ScatterProblem& problem, DeviceLimits limits, When when) {
  const std::optional<CellSize> cell = cell_size(problem);
  const ScatterIndex& index = problem.index;
  const int64_t row_keys = index.slots * index.inner;
  // Keys are held relative to a tile, and counts in a cell, in 32 bits.
  constexpr int64_t kLimit = int64_t{1} << 29;
  const bool scans_all = index.updates() <= (index.is_flat() ? kOwnedMaxScannedUpdates
                                                             : kOwnedMaxScannedUpdatesOfRows);
  if (!cell || (scans_all ? index.keys() : row_keys) > kLimit || index.length > kLimit) {
    return std::nullopt;
  }

  const int64_t queue_bytes = problem.width == 1 ? 0 : kOwnedQueue * int64_t{sizeof(uint32_t)};
  const int64_t tile_columns = std::min(problem.width, kOwnedTileColumns);
  const int64_t column_tiles = ceil_div(problem.width, tile_columns);
  const int64_t max_keys =
      std::min<int64_t>(cell->capacity(limits, queue_bytes), kMaxTileCells) / tile_columns;
  if (max_keys == 0) return std::nullopt;

  // Whole waves of equal tiles; whole rows of the index where that spares reading one twice.
  const int64_t waves =
      ceil_div(ceil_div(index.keys(), max_keys) * column_tiles, limits.multiprocessors);
  int64_t tile_keys = std::min(
      max_keys,
      ceil_div(index.keys(), std::max<int64_t>(waves * limits.multiprocessors / column_tiles, 1)));
  if (!scans_all && index.outer > 1) {
    tile_keys = row_keys <= max_keys ? std::max<int64_t>(tile_keys / row_keys, 1) * row_keys
                                     : ceil_div(row_keys, ceil_div(row_keys, max_keys));
  }
  const int64_t key_tiles = ceil_div(index.keys(), tile_keys);
  if (key_tiles * column_tiles > INT32_MAX) return std::nullopt;

  const int64_t plane_words = round_up(tile_keys * tile_columns, kWarp);
  const OwnedPlan plan{.tile_keys = static_cast<int>(tile_keys),
                       .tile_columns = static_cast<int>(tile_columns),
                       .key_tiles = key_tiles,
                       .column_tiles = column_tiles,
                       .plane_words = static_cast<int>(plane_words),
                       .shared_bytes = static_cast<int>(plane_words * cell->bytes() + queue_bytes),
                       .scans_all = scans_all};
  if (when == When::Fastest && !one_launch_pays(problem, plan, limits) &&
      !owning_rows_pays(problem, plan, limits)) {
    return std::nullopt;
  }
  return {{plan, scans_all ? 1 : 3, scans_all ? 0 : ScratchLayout::kAlignment, plan.shared_bytes}};
}

}  // namespace torchops
