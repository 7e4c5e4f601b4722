#pragma once

#include "cuda/group/counted_plan.h"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {

// What `counted` does in its first launch, for a plan with block_entries.
void count_in_block(const ScatterJob& job, const Segments& segments, const CountedPlan& plan,
                    Scratch scratch, const Context& context);

}  // namespace torchops::cuda
