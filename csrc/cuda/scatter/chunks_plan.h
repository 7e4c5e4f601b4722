// Plans the sort into chunks (chunks.cuh), with which `partition` and `binned` start.
#pragma once

#include "cuda/scatter/planning.h"

namespace torchops {

namespace geometry {

inline constexpr int kChunkThreads = 512;
inline constexpr int kMaxTiles = 2 * kChunkThreads;
inline constexpr int kSurveyBytes = kTableThreads * sizeof(int32_t);
constexpr int chunk_capacity(int element_bytes) {
  return kChunkThreads * (element_bytes == 8 ? 8 : 16);
}

}  // namespace geometry

struct ChunkPlan {
  int width;           // cells for each key
  bool holds_numbers;  // a chunk stores its updates' numbers instead of their elements
  int tiles, tile_cells;
  int count, blocks;   // the chunks, and the blocks that sort them
  int loads_stride;    // the tiles, rounded up to a vector of four
  int heavy_elements;  // a tile with more elements is heavy, and is taken first
  int split_elements;  // a tile with more is split among blocks
  int part_elements;   // the least for each of them; passed so that tuning it recompiles no kernel
  int64_t loads_at, flags_at, spans_at, values_at, cells_at;
};

// Deals `width` cells of every key out to about `tiles` tiles.
ChunkPlan plan_chunks(const ScatterProblem& problem, int width, bool holds_numbers, int64_t tiles,
                      DeviceLimits limits);
void add_chunk_scratch(const ScatterProblem& problem, ChunkPlan& plan, ScratchLayout& scratch);

}  // namespace torchops
