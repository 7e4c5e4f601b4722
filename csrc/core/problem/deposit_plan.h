// Picks how terms reach their sums.
#pragma once

#include "core/problem/deposit.h"
#include "core/problem/plan.h"
#include "core/problem/strategy.h"

namespace torchops {

// No measurement is recorded for these.
namespace thresholds {

// Each worker clears and merges its own copy of the sums; fewer terms a digit do not repay that.
inline constexpr int64_t kDepositMinTermsPerCell = 8;
// Two blocks' tables then fit in a multiprocessor of an A100 or H100.
inline constexpr int64_t kDepositMaxTableBytes = 80 * 1024;
// Tens of microseconds on one core, which repays waking another thread.
inline constexpr int64_t kDepositCpuGrain = 16384;

}  // namespace thresholds

// The same on both devices.
inline StrategyList deposit_strategies() { return {{"tables"}, {"direct"}}; }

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
