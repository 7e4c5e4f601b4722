// The outer rows of an index never share a slot, so a problem with too many outputs for
// `partition` is run as several, a slab of rows at a time and in the same scratch. The whole index
// is checked first, since one slab writes before the next is read.
//
// Chosen for a full index whose rows are too long for `owned`. Needs one slab's scratch.
#include "core/problem/scatter_parts.h"
#include "cuda/scatter/index_checks.h"
#include "cuda/scatter/job.cuh"
#include "cuda/scatter/slabs_plan.h"

namespace torchops::cuda {

void run(const ScatterJob& job, const SlabPlan& plan, Scratch scratch, const Context& context) {
  auto* flag = scratch.at<int32_t>(plan.flag_at);
  check(job.prior_fault == nullptr ? cudaMemsetAsync(flag, 0, sizeof(int32_t), context.stream)
                                   : cudaMemcpyAsync(flag, job.prior_fault, sizeof(int32_t),
                                                     cudaMemcpyDeviceToDevice, context.stream));
  const ScatterIndex& index = job.index;
  check_index(job.op, index, 0, flag, context);

  for (int64_t first = 0; first < index.outer; first += plan.rows) {
    ScatterProblem slab = outer_rows(job, first, plan.rows);
    slab.prior_fault = flag;
    run(ScatterJob(slab, context), plan.slab, scratch, context);
  }
}

}  // namespace torchops::cuda
