#include "cpu/reduce/reduce.h"

#include "cpu/reduce/tiles.h"

namespace torchops::cpu {

void reduce(const ReduceProblem& problem, const ReducePlan& plan) {
  const Tiling tiling(problem, plan);
  if (is_sum(problem.reduction)) return reduce_sum(tiling);
  if (is_statistic(problem.reduction)) return reduce_statistic(tiling);
  if (problem.reduction == Reduction::Prod) return reduce_product(tiling);
  reduce_extreme(tiling);
}

}  // namespace torchops::cpu
