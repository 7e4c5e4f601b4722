// Plans take.cu.
#pragma once

#include "cuda/group/sorted_plan.h"

namespace torchops {

namespace geometry {

// Wide rows are taken a strip of columns at a time, so that more of a table stays in the cache.
inline constexpr int kTakeStripBytes = 1024;
// A rough sort orders the updates by so many leading bits of their keys, which takes one pass.
inline constexpr int kRoughSortBits = 8;

}  // namespace geometry

struct TakePlan {
  PlanSummary summary;
  std::optional<SortLayout> sort;  // if the rows are visited roughly in the order of their keys
};

// Forcing "sorted" makes it sort its index.
TakePlan plan_take(const TakeProblem& problem, std::string_view forced);

}  // namespace torchops
