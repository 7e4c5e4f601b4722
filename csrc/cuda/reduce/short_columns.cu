// The short_columns strategy, for sums and extremes.
#include "cuda/reduce/short_columns.cuh"

namespace torchops::cuda {

void reduce_short_columns(const ReduceJob& job, const Context& context) {
  visit_plain_reducer(job, [&]<typename Reducer>(const Reducer& reducer) {
    launch<short_columns_kernel<Reducer>>(context, {job.blocks(), kReduceThreads}, job, reducer);
  });
}

}  // namespace torchops::cuda
