// The scratch and thread layout for the input's gradient of a grid_sample.
#pragma once

#include "core/problem/sample.h"

namespace torchops::cuda {

// A pixel with more neighbours is long: warps sum it, a chunk each, in place of one thread.
inline constexpr int kMaxShortNeighbours = 64;
inline constexpr int kNeighboursPerChunk = 1024;

// One chunk of a long pixel. A pixel of several keeps their sums from `first_partial` on.
struct LongChunk {
  int cell, number, first_partial;
};

// How the channels of a pixel are shared out: 2^lane_bits adjacent threads take a vector each, and
// together a strip.
struct ChannelStrips {
  int lane_bits, strips;

  explicit ChannelStrips(int64_t channels);
};

struct CellsPlan {
  ChannelStrips channels;
  int64_t max_chunks;
  // Offsets in the scratch. What lies before `points` starts as zero.
  int64_t counters, arrivals, bounds, points, scan, chunks, partials;
  int64_t scratch_bytes;
};

// Reads only the problem's sizes, type and mode.
CellsPlan plan_cells(const GridSampleProblem& problem);

}  // namespace torchops::cuda
