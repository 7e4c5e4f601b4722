#pragma once

#include "core/problem/median.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// One launch, without scratch. A line has fewer than 2^31 elements.
void median(const MedianProblem& problem, const Context& context);

}  // namespace torchops::cuda
