// The rows strategy, for sums and extremes.
#include "cuda/reduce/rows.cuh"

namespace torchops::cuda {

void reduce_rows(const ReduceJob& job, const Context& context) {
  visit_plain_reducer(job, [&]<typename Reducer>(const Reducer& reducer) {
    launch<rows_kernel<Reducer>>(context, {job.blocks(), kReduceThreads}, job, reducer);
  });
}

}  // namespace torchops::cuda
