// The CUDA entry point of reduce_axis and argreduce. It neither allocates nor waits on the stream.
#pragma once

#include "cuda/common/context.h"
#include "cuda/reduce/plan.h"

namespace torchops::cuda {

// Scratch is uninitialized and aligned to 256 bytes.
void reduce(const ReduceProblem& problem, const ReducePlan& plan, void* scratch,
            const Context& context);

}  // namespace torchops::cuda
