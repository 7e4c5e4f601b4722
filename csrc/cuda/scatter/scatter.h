// The CUDA entry points of the scatter family. None allocates or waits on the stream. A bad index
// goes to context.fault. Scratch is uninitialized and aligned to 256 bytes.
#pragma once

#include "cuda/common/context.h"
#include "cuda/group/sorted.h"
#include "cuda/scatter/index_checks.h"
#include "cuda/scatter/plan.h"
#include "cuda/take/take.h"

namespace torchops::cuda {

void scatter(const ScatterProblem& problem, const ScatterPlan& plan, void* scratch,
             const Context& context);

}  // namespace torchops::cuda
