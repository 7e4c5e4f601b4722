// The CPU entry points of the scatter family. Each gives the same bits at any thread count. A bad
// index is returned, the one at the lowest position, before an in-place target is written.
#pragma once

#include <optional>

#include "core/problem/index_fault.h"
#include "core/problem/plan.h"
#include "core/problem/scatter.h"
#include "core/problem/strategy.h"

namespace torchops::cpu {

struct ScatterPlan {
  PlanSummary summary;  // no launches; the scratch leaves out the exact fallback's
  int threads = 1;
  int grouping_threads = 1;   // for a strategy that sorts
  bool always_exact = false;  // floating-point sums use ExactSum from the start
  bool (*run)(const ScatterProblem&, const ScatterPlan&) = nullptr;  // false after a bad index
};

StrategyList scatter_strategies();

// Reads only its arguments, and no memory through their pointers. `forced` names a strategy to
// use, with all threads, if it can run the problem. `threads` is thread_count().
ScatterPlan plan_scatter(const ScatterProblem& problem, int threads, std::string_view forced);

// Allocates its own scratch.
[[nodiscard]] std::optional<IndexFault> scatter(const ScatterProblem& problem,
                                                const ScatterPlan& plan);

[[nodiscard]] std::optional<IndexFault> take(const TakeProblem& problem);

// Finds a value outside [lowest, index.slots).
[[nodiscard]] std::optional<IndexFault> check_index(const char* op, const ScatterIndex& index,
                                                    int64_t lowest);

// Finds one of the `count` offsets that decreases or leaves [0, updates].
[[nodiscard]] std::optional<IndexFault> check_offsets(const char* op, IntArray offsets,
                                                      int64_t count, int64_t updates);

// Fills the keys() + 1 offsets and the updates() order of a Groups. Both are int64 if
// needs_wide_groups(index), else int32.
[[nodiscard]] std::optional<IndexFault> group_updates(const char* op, const ScatterIndex& index,
                                                      void* offsets, void* order);

}  // namespace torchops::cpu
