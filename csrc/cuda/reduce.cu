#include <utility>

#include "cuda/reduce.h"
#include "cuda/reduce_job.cuh"

namespace torchops::cuda {

void reduce(const ReduceProblem& problem, const ReducePlan& plan, void* scratch,
            const Context& context) {
  if (plan.kernel == ReduceKernel::ProductTree) {
    return reduce_product(problem, plan, scratch, context);
  }
  const bool split = plan.grid.splits() > 1;
  ReduceJob job{problem,
                plan.grid,
                TermCast::of(problem),
                size_of(problem.out_type),
                1.0 / static_cast<double>(problem.terms),
                split ? scratch : nullptr,
                split ? static_cast<char*>(scratch) + plan.pending_offset : nullptr};
  std::swap(job.problem.reduced.axes[0], job.problem.reduced.axes[plan.run_axis]);

  if (plan.kernel == ReduceKernel::ShortRows) {
    reduce_short_rows(job, context);
  } else if (plan.kernel == ReduceKernel::Rows) {
    reduce_rows(job, context);
  } else if (plan.kernel == ReduceKernel::Columns) {
    reduce_columns(job, context);
  } else {
    reduce_strided(job, context);
  }
  if (split) finish_splits(job, context);
}

}  // namespace torchops::cuda
