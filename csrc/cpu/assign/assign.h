// Assignments of narrow or contiguous rows. The updates are written in their order, so the last one
// wins and nothing is grouped.
#pragma once

#include <optional>

#include "core/problem/assign.h"
#include "core/problem/index_fault.h"
#include "core/problem/plan.h"
#include "core/problem/strategy.h"

namespace torchops::cpu {

// Threads divide the columns or the updates, in pieces that write to different places. Where those
// are too few, each thread owns some pages of the target, and is handed the updates for them.
struct AssignPlan {
  enum class Divides : uint8_t { Columns, Updates, Pages };

  PlanSummary summary;
  int threads;
  Divides divides;
  int64_t pieces;
};

StrategyList assign_strategies();

// The updates fall into `slices` equal runs that share no key. Empty where a scatter strategy is
// faster, or another strategy is `forced`.
std::optional<AssignPlan> plan_assign(const AssignProblem& problem, int64_t slices, int threads,
                                      std::string_view forced);

// The bad index of the first update that has one.
[[nodiscard]] std::optional<IndexFault> check_indices(const AssignProblem& problem);

// The indices have been checked.
void assign(const AssignProblem& problem, const AssignPlan& plan);

}  // namespace torchops::cpu
