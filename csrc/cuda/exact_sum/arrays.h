// The CUDA kernels for arrays of exact sums. There is at least one term, or one sum. None
// allocates or waits on the stream.
#pragma once

#include "core/problem/deposit_plan.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// Merges into *result, which the caller has cleared.
void survey(const DepositTerms& terms, TermSurvey* result, const Context& context);

inline int64_t max_deposit_table_bytes(DeviceLimits limits) {
  return lesser<int64_t>(limits.shared_bytes_per_block, thresholds::kDepositMaxTableBytes);
}

void deposit(const DepositProblem& problem, const DepositPlan& plan, const Context& context);

void for_each_sum(const Repack& job, const Context& context);
void for_each_sum(const Spread& job, const Context& context);
void for_each_sum(const Round& job, const Context& context);

}  // namespace torchops::cuda
