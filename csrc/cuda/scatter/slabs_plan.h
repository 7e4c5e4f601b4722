// Plans slabs.cu.
#pragma once

#include "cuda/scatter/partition_plan.h"

namespace torchops {

struct SlabPlan {
  PartitionPlan slab;  // also runs a last slab of fewer rows
  int64_t rows;        // outer rows of the index in a slab
  int64_t flag_at;
};

MaybePlanned<SlabPlan> plan_slabs(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const SlabPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
