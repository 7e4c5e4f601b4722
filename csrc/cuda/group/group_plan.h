// What the planners of the grouping strategies share.
#pragma once

#include "cuda/segment/plan.h"

namespace torchops {

// Whether to make groups only of the keys that occur, if that takes a hash table.
bool is_sparse(const ScatterProblem& problem);
// The same after a sort, which finds those keys for nothing.
bool is_sparse_once_sorted(const ScatterProblem& problem);

// Whether a sort can move the updates themselves, in place of their numbers.
bool can_carry_values(const ScatterProblem& problem);

}  // namespace torchops
