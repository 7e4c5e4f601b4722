// The table of CUDA scatter strategies, and the choice among them. No kernel includes this.
#pragma once

#include <tuple>
#include <variant>

#include "cuda/group/binned_plan.h"
#include "cuda/group/counted_plan.h"
#include "cuda/group/sorted_plan.h"
#include "cuda/scatter/atomic_plan.h"
#include "cuda/scatter/owned_plan.h"
#include "cuda/scatter/partition_plan.h"
#include "cuda/scatter/planes_plan.h"
#include "cuda/scatter/table_plan.h"
#include "cuda/segment/plan.h"

namespace torchops {

template <typename Plan>
struct ScatterStrategy {
  std::string_view name;
  ScatterNeeds serves;
  MaybePlanned<Plan> (*plan)(const ScatterProblem&, DeviceLimits, When);
};

template <typename Plan>
ScatterStrategy(std::string_view, ScatterNeeds,
                MaybePlanned<Plan> (*)(const ScatterProblem&, DeviceLimits, When))
    -> ScatterStrategy<Plan>;

// A shared-memory table reads src row by row, and forgets in which order the updates came.
inline constexpr ScatterNeeds kServedByCells = needs::kIndex | needs::kSumsAndExtremes;
// An unstable sort loses the order that products need.
inline constexpr ScatterNeeds kServedUnordered = needs::kAll & ~(needs::kGroups | needs::kProduct);

// A call takes the first strategy that serves it and expects to be fastest. The last two always
// do, and between them serve every problem.
inline constexpr std::tuple kScatterStrategies{
    ScatterStrategy{"planes", needs::kIndex | needs::kFloatSum, plan_planes},
    ScatterStrategy{"owned", kServedByCells, plan_owned},
    ScatterStrategy{"atomic", needs::kIndex | needs::kPlainIntegerSum, plan_atomic},
    ScatterStrategy{"table", kServedByCells, plan_table},
    ScatterStrategy{"partition", kServedByCells, plan_partition},
    ScatterStrategy{"counted", kServedUnordered, plan_counted},
    ScatterStrategy{"binned", kServedUnordered, plan_binned},
    ScatterStrategy{"sorted", needs::kAll & ~needs::kGroups, plan_sorted},
    ScatterStrategy{"grouped", needs::kAll & ~needs::kIndex, plan_grouped},
};

template <typename... Plans>
std::variant<Plans...> any_plan_of(const std::tuple<ScatterStrategy<Plans>...>& table);

struct ScatterPlan {
  PlanSummary summary;
  std::optional<int> shared_bytes;
  decltype(any_plan_of(kScatterStrategies)) strategy;
};

// `forced` names a strategy to use if it can run the problem.
ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced);

StrategyList scatter_strategies();

}  // namespace torchops
