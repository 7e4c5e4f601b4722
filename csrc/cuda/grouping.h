// The CUDA kernels for core/grouping_problem.h. None allocates or waits on the stream.
#pragma once

#include "core/grouping_problem.h"
#include "cuda/context.h"

namespace torchops::cuda {

// A bad offset goes to context.fault and sets *flag, which the caller has cleared. The offsets are
// then still in range, and every key is -1.
void group_offsets(const OffsetsProblem& problem, int32_t* flag, const Context& context);

void dot_rows(const DotProblem& problem, const Context& context);

}  // namespace torchops::cuda
