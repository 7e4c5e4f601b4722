// Plans the segment reduction, in which every grouping strategy ends.
#pragma once

#include "cuda/scatter/planning.h"

namespace torchops {

namespace geometry {

inline constexpr int kSegmentThreads = 256;
inline constexpr int kMaxTileColumns = 128;
inline constexpr int kMaxChunksPerGroup = 512;
inline constexpr int kLongTaskBytes = 16;
constexpr int full_vector(int element_bytes) { return lesser(16 / element_bytes, 8); }
constexpr int spaced_vector(int element_bytes) { return element_bytes == 8 ? 3 : 4; }
// A thread notes its unproved results in 64 bits.
constexpr int max_segment_rounds(int vector) { return lesser(64 / vector, 16); }
// Fewer where a thread's accumulators need the registers.
constexpr int segment_blocks_per_multiprocessor(int64_t state_bytes) {
  return state_bytes > 64 ? 3 : 4;
}
constexpr int partial_bytes(bool is_float64_sum) { return is_float64_sum ? 24 : 16; }

}  // namespace geometry

struct SegmentPlan {
  bool sparse;         // the groups are those that occur, not one per key
  int64_t groups;      // some may be empty
  bool fits_32_bits;   // places, keys and strides in bytes fit 31 bits
  int vector;          // columns for each thread
  bool spaced;         // a thread's columns are not adjacent
  int64_t vectors;     // in a row
  int tile_lanes;      // threads side by side on a row of a long group
  int64_t tiles;       // of tile_lanes vectors, in a row
  int64_t short_rows;  // the longest group that one thread reduces
  int64_t chunk_rows;  // the piece of a longer group that one block reduces
  int long_blocks;     // the first blocks of the grid, which take the long groups
  // The blocks that take the short groups. They may overlap the long blocks.
  int64_t short_blocks, first_short_block;
  bool redoes;  // a further launch shares out the unproved sums of very long groups
  int64_t arrivals_at, cleared_bytes, tasks_at, partials_at;
};

// Whether a thread can move several columns with one instruction.
bool has_aligned_vectors(const ScatterProblem& problem);

// Takes the start of the scratch, and for its partials at least `min_partials_bytes`.
SegmentPlan plan_segments(const ScatterProblem& problem, DeviceLimits limits, bool sparse,
                          int64_t groups, ScratchLayout& scratch, int64_t min_partials_bytes = 0);

// With the copy of a new target, which a sparse segment reduction needs first.
int segment_launches(const ScatterProblem& problem, const SegmentPlan& plan);

// Of enlist_long_groups.
inline int enlist_launches(const SegmentPlan& plan) { return plan.long_blocks > 0 ? 1 : 0; }

// The strategy of a problem that brings its groups.
MaybePlanned<SegmentPlan> plan_grouped(const ScatterProblem& problem, DeviceLimits limits,
                                       When when);

namespace cuda {

void run(const ScatterJob& job, const SegmentPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
