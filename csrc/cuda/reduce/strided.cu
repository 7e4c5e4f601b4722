// Each thread loads single elements, many at a time, at any strides. The planner turns the teams
// across the outputs or along the terms, whichever lie closer.
//
// Chosen when: no other strategy can run the problem, as with odd widths, slices with a step, or a
// rare `dtype=`.
#include "cuda/reduce/columns.cuh"

namespace torchops::cuda {

void reduce_strided(const ReduceJob& job, const Context& context) {
  const auto run = [&]<typename Reducer>(const Reducer& reducer) {
    launch<columns_kernel<Reducer, 1>>(context, {job.blocks(), kReduceThreads}, job, reducer);
  };
  if (job.takes_words) return visit_word_reducer(job, run);
  if (needs_cast(job.problem)) return visit_casting_reducer(job, run);
  visit_plain_reducer(job, run);
}

}  // namespace torchops::cuda
