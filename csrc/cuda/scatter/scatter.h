// The CUDA entry points of the scatter family. None allocates or waits on the stream. A bad index
// goes to context.fault. Scratch is uninitialized and aligned to 256 bytes.
#pragma once

#include "cuda/common/context.h"
#include "cuda/scatter/plan.h"

namespace torchops::cuda {

void scatter(const ScatterProblem& problem, const ScatterPlan& plan, void* scratch,
             const Context& context);

// The row of a bad index is filled with NaN, or with zeros if the type has none.
void take(const TakeProblem& problem, const TakePlan& plan, void* scratch, const Context& context);

// Sets *flag, which the caller has cleared, if a value is outside [lowest, index.slots).
void check_index(const char* op, const ScatterIndex& index, int64_t lowest, int32_t* flag,
                 const Context& context);

// Sets *flag, which the caller has cleared, if the `count` offsets decrease or leave [0, updates].
void check_offsets(const char* op, IntArray offsets, int64_t count, int64_t updates, int32_t* flag,
                   const Context& context);

// Fills the keys() + 1 offsets and the updates() order of `groups`. Both are int64 if
// needs_wide_groups(index), else int32. A bad index sets *flag, which the caller has cleared;
// the arrays then still hold offsets and update numbers that are in range.
// Scratch: grouping_scratch_bytes(index).
void group_updates(const char* op, const ScatterIndex& index, void* offsets, void* order,
                   int32_t* flag, void* scratch, const Context& context);

}  // namespace torchops::cuda
