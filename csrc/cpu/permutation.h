#pragma once

#include "core/permutation_problem.h"

namespace torchops::cpu {

// Requires a positive count, and positions that are in range.
void permute(const PermutationProblem& problem);

}  // namespace torchops::cpu
