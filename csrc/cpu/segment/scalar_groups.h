#pragma once

#include <vector>

#include "cpu/segment/terms.h"

namespace torchops::cpu {

// Writes the floating-point sums or means of the short `groups` of a problem of width 1, as in the
// product of a CSR matrix and a vector. Returns the groups that are long or not proved. Call it
// inside parallel_for.
std::vector<int64_t> sum_scalar_groups(const ScatterProblem& problem, const GroupList& list,
                                       Range groups);

}  // namespace torchops::cpu
