// Plans counted.cu and count_in_block.cu.
#pragma once

#include "cuda/segment/plan.h"

namespace torchops {

namespace geometry {

inline constexpr int kCountThreads = 1024;
inline constexpr int kFewCountThreads = 256;
inline constexpr int kCountBatch = 8;

}  // namespace geometry

struct CountedPlan {
  SegmentPlan segments;
  int blocks, threads, shared_bytes;
  int block_entries;    // if positive, one block does it all, with so many counters
  bool counts_locally;  // each block first counts in shared memory
  int hash_entries;
  // The hash table lies at order_at and the ranks at segments.partials_at, until those are written.
  int64_t keys_at, begin_at, end_at, order_at;
};

MaybePlanned<CountedPlan> plan_counted(const ScatterProblem& problem, DeviceLimits limits,
                                       When when);

namespace cuda {

void run(const ScatterJob& job, const CountedPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
