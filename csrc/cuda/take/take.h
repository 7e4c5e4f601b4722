// Reads the rows that an index names.
#pragma once

#include "cuda/common/context.h"
#include "cuda/take/plan.h"

namespace torchops::cuda {

// The row of a bad index is filled with NaN, or with zeros if the type has none.
void take(const TakeProblem& problem, const TakePlan& plan, void* scratch, const Context& context);

}  // namespace torchops::cuda
