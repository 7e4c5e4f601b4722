#pragma once

#include "core/problem/permutation.h"

namespace torchops::cpu {

// Requires a positive count, and positions that are in range.
void permute(const PermutationProblem& problem);

}  // namespace torchops::cpu
