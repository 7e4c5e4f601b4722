#pragma once

#include "core/problem/permutation.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// The most that a grid's second dimension holds.
inline constexpr int64_t kMaxPermutationBatch = 65535;

// One launch and no scratch. Requires a positive count. A bad position goes to context.fault and
// gets the value 0.
void permute(const PermutationProblem& problem, const Context& context);

}  // namespace torchops::cuda
