#include "cuda/scatter/job.cuh"
#include "cuda/scatter/scatter.h"

namespace torchops::cuda {

void scatter(const ScatterProblem& problem, const ScatterPlan& plan, void* scratch,
             const Context& context) {
  const ScatterJob job(problem, context);
  std::visit([&](const auto& strategy) { run(job, strategy, Scratch(scratch), context); },
             plan.strategy);
}

}  // namespace torchops::cuda
