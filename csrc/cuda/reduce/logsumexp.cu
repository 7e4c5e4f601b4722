// LogSumExp on every strategy. A kernel whose teams take whole rows finds their maxima itself.
#include "cuda/common/reducer_statistics.cuh"
#include "cuda/reduce/statistics.cuh"

namespace torchops::cuda {

void reduce_logsumexp(const ReduceJob& job, ReduceKernel kernel, const Context& context) {
  visit_float(job.problem.in_type, [&]<typename T>(T) {
    launch_statistic(job, LogSumExp<T>(job.problem.in_type), kernel, context);
  });
}

}  // namespace torchops::cuda
