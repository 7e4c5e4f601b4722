#pragma once

#include "cuda/common/context.h"
#include "cuda/resample/plan.h"

namespace torchops::cuda {

// Writes every element of problem.result. `scratch` has the plan's scratch_bytes.
void run_resample(const resample::Problem& problem, const ResamplePlan& plan, void* scratch,
                  const Context& context);

}  // namespace torchops::cuda
