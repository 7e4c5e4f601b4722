// Plans atomic.cu.
#pragma once

#include "cuda/scatter/planning.h"

namespace torchops {

namespace geometry {

inline constexpr int kAtomicThreads = 256;
inline constexpr int kAtomicBatch = 8;
inline constexpr int kAtomicBlocksPerMultiprocessor = 4;

}  // namespace geometry

struct AtomicPlan {
  int blocks;
  int strip_width, block_rows;  // the columns and rows that a block takes at once
  uint32_t strips, batches;     // across the columns, and down the updates
  bool by_columns;              // the target is stored by columns
};

MaybePlanned<AtomicPlan> plan_atomic(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const AtomicPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
