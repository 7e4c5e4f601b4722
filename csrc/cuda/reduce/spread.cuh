// Var, Std and Norm on every strategy. The types are instantiated in files of their own, which
// compile side by side.
#pragma once

#include "cuda/common/reducer_statistics.cuh"
#include "cuda/reduce/statistics.cuh"

namespace torchops::cuda {

// The most additions that any term passes through: a thread's own, its team's, and the splits'.
inline int64_t longest_chain(const ReduceJob& job, ReduceKernel kernel) {
  // A lane of a row takes whole packs, and some of the single terms at both ends.
  constexpr int64_t kExtraTermsPerRun = 3 * kPackBytes;
  constexpr int64_t kMergeSteps = 32;
  const ReduceGrid& grid = job.grid;
  const bool may_be_rescaled = job.problem.terms <= kRedoAloneMaxTerms;  // by one thread
  if (may_be_rescaled || kernel == ReduceKernel::ShortRows ||
      kernel == ReduceKernel::ShortColumns) {
    return job.problem.terms;
  }
  const int64_t own = (ceil_div(grid.terms_per_split, grid.term_lanes.count) + kExtraTermsPerRun) *
                      ceil_div(grid.runs_per_split, grid.run_lanes.count);
  return lesser(own + kMergeSteps + grid.splits(), job.problem.terms);
}

template <typename T>
void reduce_spread(const ReduceJob& job, ReduceKernel kernel, const Context& context) {
  const Spread<T> reducer(job.problem, longest_chain(job, kernel));
  launch_statistic(job, reducer, kernel, context);
  if (job.pending == nullptr) return;
  if constexpr (sizeof(T) == 2) {
    if (reducer.widens) return launch_redo<ExactMoments<float>>(job, context);
  }
  launch_redo<ExactMoments<T>>(job, context);
}

}  // namespace torchops::cuda
