// Picks a CUDA strategy for a scatter and sizes its launches and scratch.
#pragma once

#include "core/plan.h"
#include "core/scatter_problem.h"

namespace torchops {

struct ScatterPlan {
  PlanSummary summary;
};

// Reads only its arguments, and no memory through their pointers, so every route can be tested
// without a GPU. `forced` names a strategy to use if it can run the problem.
ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced);

inline bool needs_wide_groups(const ScatterIndex& index) {
  return greater(index.updates(), index.keys()) >= INT32_MAX;
}

int64_t grouping_scratch_bytes(const ScatterIndex& index);

}  // namespace torchops
