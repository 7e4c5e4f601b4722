// Picks how terms reach their sums.
#pragma once

#include "core/problem/deposit.h"
#include "core/problem/plan.h"
#include "core/problem/thresholds.h"

namespace torchops {

struct DepositPlan {
  PlanSummary summary;
  // Whether each thread or block adds into a table of its own first.
  bool uses_tables;
};

// `table_bytes` is the most that one worker's table may take.
inline DepositPlan plan_deposit(const DepositProblem& problem, int64_t table_bytes,
                                std::string_view forced) {
  const bool fits = problem.cells() > 0 && problem.cells() <= table_bytes / 8;
  const bool repays =
      problem.terms.index.updates() >= problem.cells() * thresholds::kDepositMinTermsPerCell;
  if (fits && forced != "direct" && (repays || forced == "tables")) return {{"tables", 1, 0}, true};
  return {{"direct", 1, 0}, false};
}

}  // namespace torchops
