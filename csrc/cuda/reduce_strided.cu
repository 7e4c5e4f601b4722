// Each thread loads single elements, many at a time, at any strides. The planner turns the teams
// across the outputs or along the terms, whichever lie closer.
//
// Chosen when: no other strategy can run the problem, as with odd widths, slices with a step, or a
// rare `dtype=`.
#include "cuda/reduce_columns.cuh"

namespace torchops::cuda {

void reduce_strided(const ReduceJob& job, const Context& context) {
  visit_reducer(job, [&]<typename Reducer>(const Reducer& reducer) {
    launch<columns_kernel<Reducer, 1>>(context, {job.blocks(), kReduceThreads}, job, reducer);
  });
}

}  // namespace torchops::cuda
