#pragma once

#include "core/index_keys.h"
#include "cuda/context.h"

namespace torchops::cuda {

// A bad index goes to context.fault and sets *flag. The first pass clears the flag itself.
void index_keys(const IndexKeysProblem& problem, int32_t* flag, const Context& context);

}  // namespace torchops::cuda
