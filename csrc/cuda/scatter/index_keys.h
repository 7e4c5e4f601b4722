#pragma once

#include "core/problem/index_keys.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// A bad index goes to context.fault and sets *flag. The first pass clears the flag itself.
void index_keys(const IndexKeysProblem& problem, int32_t* flag, const Context& context);

}  // namespace torchops::cuda
