#include "cuda/scatter/chunks_plan.h"

#include <algorithm>

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// With fewer elements for each part, one block finishes a heavy tile about as soon as several could
// merge theirs.
constexpr int64_t kMinPartElements = 4096;

int value_bytes(const ScatterProblem& problem, const ChunkPlan& plan) {
  return plan.holds_numbers ? int{sizeof(uint16_t)} : size_of(problem.dtype);
}

}  // namespace

ChunkPlan plan_chunks(const ScatterProblem& problem, int width, bool holds_numbers, int64_t tiles,
                      DeviceLimits limits) {
  const int64_t lines = ceil_div(problem.index.keys() * width, kWarp);
  const int64_t whole_waves = round_up(tiles, limits.multiprocessors);
  ChunkPlan plan{};
  plan.width = width;
  plan.holds_numbers = holds_numbers;
  plan.tiles = static_cast<int>(std::clamp<int64_t>(std::min(whole_waves, lines), 2, kMaxTiles));
  plan.tile_cells = static_cast<int>(ceil_div(lines, plan.tiles) * kWarp);
  const int chunk_updates =
      chunk_capacity(value_bytes(problem, plan)) / kChunkThreads * (kChunkThreads / width);
  plan.count = static_cast<int>(ceil_div(problem.index.updates(), chunk_updates));
  plan.blocks = std::min({plan.count, 2 * limits.multiprocessors, kTableThreads});
  plan.loads_stride = static_cast<int>(round_up(plan.tiles, 4));
  const int64_t fair_share =
      problem.index.updates() * width / std::max(plan.tiles, limits.multiprocessors);
  plan.part_elements = kMinPartElements;
  plan.heavy_elements = static_cast<int>(std::max(2 * kMinPartElements, fair_share * 3 / 2));
  plan.split_elements = plan.heavy_elements;
  return plan;
}

void add_chunk_scratch(const ScatterProblem& problem, ChunkPlan& plan, ScratchLayout& scratch) {
  const int64_t places = int64_t{plan.count} * chunk_capacity(value_bytes(problem, plan));
  plan.loads_at = scratch.add(kInt32Bytes * plan.blocks * plan.loads_stride);
  plan.flags_at = scratch.add(kInt32Bytes * (plan.blocks + 1));
  plan.spans_at = scratch.add(kInt32Bytes * plan.count * plan.tiles);
  plan.values_at = scratch.add(places * value_bytes(problem, plan));
  plan.cells_at = scratch.add(places * int64_t{sizeof(uint16_t)});
}

}  // namespace torchops
