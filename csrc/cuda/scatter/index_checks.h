// Checks that run before the kernels that trust an index or offsets.
#pragma once

#include "core/problem/scatter.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// Sets *flag, which the caller has cleared, if a value is outside [lowest, index.slots).
void check_index(const char* op, const ScatterIndex& index, int64_t lowest, int32_t* flag,
                 const Context& context);

// Sets *flag, which the caller has cleared, if the `count` offsets decrease or leave [0, updates].
void check_offsets(const char* op, IntArray offsets, int64_t count, int64_t updates, int32_t* flag,
                   const Context& context);

}  // namespace torchops::cuda
