#pragma once

#include "core/problem/rescale.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

void rescale(const RescaleProblem& problem, const Context& context);

}  // namespace torchops::cuda
