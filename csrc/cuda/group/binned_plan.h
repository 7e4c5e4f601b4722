// Plans binned.cu.
#pragma once

#include "cuda/scatter/chunks_plan.h"
#include "cuda/segment/plan.h"

namespace torchops {

namespace geometry {

// For each warp, the cells that wait to be listed as groups.
inline constexpr int kWaitingCells = 2 * kWarp;
inline constexpr int kWaitingBytes = kTableThreads / kWarp * kWaitingCells * sizeof(uint16_t);
static_assert(kWaitingBytes >= kSurveyBytes);

}  // namespace geometry

struct BinnedPlan {
  SegmentPlan segments;
  ChunkPlan chunks;
  int blocks, shared_bytes;
  int staged;  // the updates of a tile that are put in order in shared memory
  int64_t pool_at, keys_at, offsets_at, placed_at;
};

MaybePlanned<BinnedPlan> plan_binned(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const BinnedPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
