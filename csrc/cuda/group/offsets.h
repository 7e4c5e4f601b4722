// Reads CSR offsets as groups. It neither allocates nor waits on the stream.
#pragma once

#include "core/problem/offsets.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// A bad offset goes to context.fault and sets *flag, which the caller has cleared. The offsets are
// then still in range, and every key is -1.
void group_offsets(const OffsetsProblem& problem, int32_t* flag, const Context& context);

}  // namespace torchops::cuda
