// Each of these writes every element of problem.result.
#pragma once

#include "cuda/common/context.h"
#include "cuda/resample/plan.h"
#include "cuda/resample/selected_plan.h"

namespace torchops::cuda {

// For weighted and averaged terms. `scratch` has the plan's scratch_bytes.
void run_pixels(const resample::Problem& problem, const PixelsPlan& plan, void* scratch,
                const Context& context);

void run_selected(const resample::Problem& problem, const SelectedPlan& plan,
                  const Context& context);

}  // namespace torchops::cuda
