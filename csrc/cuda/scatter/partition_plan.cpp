#include "cuda/scatter/partition_plan.h"

#include <algorithm>

#include "cuda/scatter/cell_size.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// Up to so many scalars or rows, `counted` is as quick, and is slowed less by a skewed index.
constexpr int64_t kCountedFirstScalars = 1 << 15;
constexpr int64_t kCountedFirstUpdates = 3 << 15;
// Partitioning copies every element with its cell number. Wider rows are cheaper to group.
constexpr int64_t kPartitionMaxRowBytes = 32;
// Beyond this many elements narrow rows are too, unless each output gets several of them.
constexpr int64_t kPartitionMaxSparseElements = 3 << 19;
constexpr int64_t kPartitionMinElementsPerOutput = 8;
// Every cell is cleared and read, so the bytes of table for each element are limited; less tightly
// for a new target, all of which has to be written anyway.
constexpr int64_t kPartitionMaxBytesPerElement = 256;
constexpr int64_t kPartitionMaxBytesPerElementInPlace = 32;

// Whether partitioning beats grouping.
bool partitioning_pays(const ScatterProblem& problem) {
  if (problem.index.updates() <= (problem.width == 1 ? kCountedFirstScalars : kCountedFirstUpdates))
    return false;
  const int64_t row_bytes = problem.width * (size_of(problem.dtype) + int64_t{sizeof(uint16_t)});
  const int64_t elements = elements_of(problem);
  const int64_t table_bytes = outputs_of(problem) * cell_size(problem).value_or(CellSize{}).bytes();
  return row_bytes <= kPartitionMaxRowBytes &&
         (problem.width == 1 || elements <= kPartitionMaxSparseElements ||
          elements >= kPartitionMinElementsPerOutput * outputs_of(problem)) &&
         table_bytes / elements <= (problem.in_place ? kPartitionMaxBytesPerElementInPlace
                                                     : kPartitionMaxBytesPerElement);
}

}  // namespace

MaybePlanned<PartitionPlan> plan_partition(const ScatterProblem& problem, DeviceLimits limits,
                                           When when) {
  if (when == When::Fastest && !partitioning_pays(problem)) return std::nullopt;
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
  return {{plan, 2, scratch.bytes(), plan.shared_bytes}};
}

}  // namespace torchops
