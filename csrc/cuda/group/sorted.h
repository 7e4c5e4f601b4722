// Groups an index once, for several calls to use.
#pragma once

#include "cuda/common/context.h"
#include "cuda/group/sorted_plan.h"

namespace torchops::cuda {

// Fills the keys() + 1 offsets and the updates() order of `groups`. Both are int64 if
// needs_wide_groups(index), else int32. A bad index sets *flag, which the caller has cleared;
// the arrays then still hold offsets and update numbers that are in range.
// Scratch: grouping_scratch_bytes(index).
void group_updates(const char* op, const ScatterIndex& index, void* offsets, void* order,
                   int32_t* flag, void* scratch, const Context& context);

}  // namespace torchops::cuda
