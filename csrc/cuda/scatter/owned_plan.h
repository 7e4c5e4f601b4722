// Plans owned.cu.
#pragma once

#include "cuda/scatter/planning.h"

namespace torchops {

namespace geometry {

// The most updates that a block queues between reading their keys and adding their rows.
inline constexpr int kOwnedQueue = 8 * kTableThreads;

}  // namespace geometry

struct OwnedPlan {
  int tile_keys, tile_columns;
  int64_t key_tiles, column_tiles;
  int plane_words, shared_bytes;
  bool scans_all;  // every block reads the whole index, so nothing has to check it beforehand
};

MaybePlanned<OwnedPlan> plan_owned(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const OwnedPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
