// Plans partition.cu.
#pragma once

#include "cuda/scatter/chunks_plan.h"

namespace torchops {

struct PartitionPlan {
  ChunkPlan chunks;
  int blocks, shared_bytes;
  int64_t mergings_at, pool_at, cleared_bytes;
};

MaybePlanned<PartitionPlan> plan_partition(const ScatterProblem& problem, DeviceLimits limits,
                                           When when);

namespace cuda {

void run(const ScatterJob& job, const PartitionPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
