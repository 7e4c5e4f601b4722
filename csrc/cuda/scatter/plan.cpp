#include "cuda/scatter/plan.h"

#include <stdexcept>

namespace torchops {

ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced) {
  ScatterPlan plan{};
  const auto try_one = [&](const auto& strategy, When when) {
    if (when == When::Possible && strategy.name != forced) return false;
    if (!can_serve(strategy.serves, problem)) return false;
    const auto planned = strategy.plan(problem, limits, when);
    if (!planned) return false;
    plan = {{strategy.name, planned->launches, planned->scratch_bytes},
            planned->shared_bytes,
            planned->plan};
    return true;
  };
  const auto try_all = [&](When when) {
    return std::apply([&](const auto&... strategy) { return (try_one(strategy, when) || ...); },
                      kScatterStrategies);
  };
  if (try_all(When::Possible) || try_all(When::Fastest)) return plan;
  throw std::logic_error("torchops: no CUDA strategy serves this scatter");
}

StrategyList scatter_strategies() {
  return std::apply(
      [](const auto&... strategy) { return StrategyList{{strategy.name, strategy.serves}...}; },
      kScatterStrategies);
}

}  // namespace torchops
