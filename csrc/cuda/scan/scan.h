// The CUDA entry point of cumsum. It neither allocates nor waits on the stream.
#pragma once

#include "cuda/common/context.h"
#include "cuda/scan/plan.h"

namespace torchops::cuda {

void scan(const ScanProblem& problem, const ScanPlan& plan, void* scratch, const Context& context);

}  // namespace torchops::cuda
