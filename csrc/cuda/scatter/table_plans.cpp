// Plans for the strategies that accumulate in shared-memory tables.
#include <algorithm>

#include "core/problem/thresholds.h"
#include "cuda/scatter/geometry.h"
#include "cuda/scatter/strategies.h"

namespace torchops {
namespace {

using namespace geometry;
using namespace thresholds;

struct CellSize {
  int64_t words, word_bytes;

  int64_t bytes() const { return words * word_bytes; }
  int64_t total_bytes() const { return words * int64_t{sizeof(int64_t)}; }

  // The cells that fit beside `other_bytes`, in whole lines of banks.
  int64_t capacity(DeviceLimits limits, int64_t other_bytes = 0) const {
    const int64_t free_bytes = limits.shared_bytes_per_block - kReservedSharedBytes - other_bytes;
    return std::max<int64_t>(free_bytes, 0) / bytes() / kWarp * kWarp;
  }
};

// Nothing for a reduction that depends on the positions of its updates, or for rows too far apart
// for the kernels' 32-bit strides.
std::optional<CellSize> cell_size(const ScatterProblem& problem) {
  if (!has_near_rows(problem)) return std::nullopt;
  const int64_t count_words = counts_updates(problem) ? 1 : 0;
  const bool wide = size_of(problem.dtype) == 8;
  switch (combine_of(problem)) {
    case Combine::FloatSum: {
      const int digits = visit_float(problem.dtype, []<typename T>(T) { return kCellDigits<T>; });
      return CellSize{digits + 1 + count_words, 4};
    }
    case Combine::IntegerSum:
      return CellSize{(wide ? 2 : 1) + count_words, 4};
    case Combine::Extreme:
      return CellSize{1 + count_words, wide ? 8 : 4};
    default:
      return std::nullopt;
  }
}

}  // namespace

int64_t cell_bytes(const ScatterProblem& problem) {
  return cell_size(problem).value_or(CellSize{}).bytes();
}

std::optional<ScatterPlan> plan_table(const ScatterProblem& problem, DeviceLimits limits) {
  const std::optional<CellSize> cell = cell_size(problem);
  const int64_t keys = problem.index.keys();
  const int64_t width = problem.width;
  if (!cell || width > kWarp) return std::nullopt;
  const int64_t room_per_key = cell->capacity(limits) / keys;
  if (room_per_key < width) return std::nullopt;

  const int64_t block_elements =
      std::max(kTableMinBlockElements, kTableMinBlockElementsPerCell * keys * width);
  const int64_t blocks = std::clamp<int64_t>(problem.index.updates() * width / block_elements, 1,
                                             limits.multiprocessors);
  if (problem.index.updates() / blocks >= INT32_MAX / 2) return std::nullopt;  // a block's counts

  // A power of two divides the banks, so that each replica keeps to its own.
  const int64_t line_words = int64_t{1} << (bit_width(std::min<int64_t>(room_per_key, kWarp)) - 1);
  const int64_t key_words = std::max(line_words, width);
  const int64_t plane_words = round_up(keys * key_words, kWarp);

  ScratchLayout scratch;
  scratch.add(kMergingBytes + sizeof(int32_t));
  const int64_t totals_at = scratch.add(keys * width * cell->total_bytes());
  return ScatterPlan{{"table", 2, scratch.bytes()},
                     TablePlan{.blocks = static_cast<int>(blocks),
                               .replicas = static_cast<int>(key_words / width),
                               .key_words = static_cast<int>(key_words),
                               .plane_words = static_cast<int>(plane_words),
                               .shared_bytes = static_cast<int>(plane_words * cell->bytes()),
                               .totals_at = totals_at,
                               .cleared_bytes = scratch.bytes()}};
}

std::optional<ScatterPlan> plan_owned(const ScatterProblem& problem, DeviceLimits limits) {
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
  return ScatterPlan{
      {"owned", scans_all ? 1 : 3, scans_all ? 0 : ScratchLayout::kAlignment},
      OwnedPlan{.tile_keys = static_cast<int>(tile_keys),
                .tile_columns = static_cast<int>(tile_columns),
                .key_tiles = key_tiles,
                .column_tiles = column_tiles,
                .plane_words = static_cast<int>(plane_words),
                .shared_bytes = static_cast<int>(plane_words * cell->bytes() + queue_bytes),
                .scans_all = scans_all}};
}

std::optional<ScatterPlan> plan_partition(const ScatterProblem& problem, DeviceLimits limits) {
  const std::optional<CellSize> cell = cell_size(problem);
  const int64_t elements = problem.index.updates() * problem.width;
  if (!cell || problem.width > kWarp || elements >= INT32_MAX / 2) return std::nullopt;
  const int64_t lines = ceil_div(problem.index.keys() * problem.width, kWarp);
  const int64_t max_lines =
      std::min<int64_t>(cell->capacity(limits), kMaxTileCells) / kWarp - 1;  // one is spare
  if (max_lines <= 0 || lines > max_lines * kMaxTiles) return std::nullopt;

  PartitionPlan plan{};
  ChunkPlan& chunks = plan.chunks;
  chunks = plan_chunks(problem, static_cast<int>(problem.width), /*holds_numbers=*/false,
                       ceil_div(lines, max_lines), limits);
  plan.blocks = std::min(chunks.tiles, limits.multiprocessors);
  plan.shared_bytes =
      std::max(static_cast<int>((chunks.tile_cells + kWarp) * cell->bytes()), kSurveyBytes);

  ScratchLayout scratch;
  if (elements > chunks.heavy_elements) {
    // The pool takes about a byte for each element. No more tiles than it holds can be split.
    const int64_t tile_bytes = chunks.tile_cells * cell->total_bytes();
    const int64_t pool_tiles = std::clamp<int64_t>(elements / tile_bytes, 1, chunks.tiles);
    plan.blocks = limits.multiprocessors;
    chunks.split_elements =
        std::max(chunks.split_elements, static_cast<int>(elements / (pool_tiles + 1)));
    plan.mergings_at = scratch.add(pool_tiles * kMergingBytes);
    plan.pool_at = scratch.add(pool_tiles * tile_bytes);
  }
  plan.cleared_bytes = scratch.bytes();
  add_chunk_scratch(problem, chunks, scratch);
  return ScatterPlan{{"partition", 2, scratch.bytes()}, plan};
}

std::optional<ScatterPlan> plan_slabs(const ScatterProblem& problem, DeviceLimits limits) {
  const std::optional<CellSize> cell = cell_size(problem);
  const ScatterIndex& index = problem.index;
  if (!cell || index.outer == 1) return std::nullopt;
  const int64_t tile_cells = std::min<int64_t>(cell->capacity(limits), kMaxTileCells) - kWarp;
  const int64_t slab_cells =
      std::min<int64_t>(kSlabWaves * limits.multiprocessors, kMaxTiles) * tile_cells;
  const int64_t most_rows = std::clamp<int64_t>(
      slab_cells / (index.slots * index.inner * problem.width), 1, ceil_div(index.outer, 2));
  const int64_t slabs = ceil_div(index.outer, most_rows);

  ScatterProblem slab = problem;
  slab.index.outer = ceil_div(index.outer, slabs);
  const std::optional<ScatterPlan> plan = plan_partition(slab, limits);
  if (!plan) return std::nullopt;
  const int64_t flag_at = plan->summary.scratch_bytes;
  return ScatterPlan{{"slabs", static_cast<int>(2 + slabs * plan->summary.launches),
                      flag_at + ScratchLayout::kAlignment},
                     SlabPlan{std::get<PartitionPlan>(plan->strategy), slab.index.outer, flag_at}};
}

}  // namespace torchops
