// The CPU kernels for arrays of exact sums. There is at least one term, or one sum.
#pragma once

#include <optional>

#include "core/problem/deposit_plan.h"

namespace torchops::cpu {

TermSurvey survey(const DepositTerms& terms);

// Leaves out the terms without room, and returns the fault of one.
std::optional<IndexFault> deposit(const DepositProblem& problem, const DepositPlan& plan);

void for_each_sum(const Repack& job);
void for_each_sum(const Spread& job);
void for_each_sum(const Round& job);

}  // namespace torchops::cpu
