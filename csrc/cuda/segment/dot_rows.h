#pragma once

#include "core/problem/dot_rows.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// Neither allocates nor waits on the stream.
void dot_rows(const DotProblem& problem, const Context& context);

}  // namespace torchops::cuda
