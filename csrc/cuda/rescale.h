#pragma once

#include "core/rescale.h"
#include "cuda/context.h"

namespace torchops::cuda {

void rescale(const RescaleProblem& problem, const Context& context);

}  // namespace torchops::cuda
