// The short_rows strategy, for sums and extremes.
#include "cuda/reduce/short_rows.cuh"

namespace torchops::cuda {

void reduce_short_rows(const ReduceJob& job, const Context& context) {
  visit_plain_reducer(job, [&]<typename Reducer>(const Reducer& reducer) {
    launch<short_rows_kernel<Reducer>>(context, {job.blocks(), kReduceThreads}, job, reducer);
  });
}

}  // namespace torchops::cuda
