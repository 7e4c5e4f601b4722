// The outer rows of an index never share a slot, so a problem with too many outputs for
// `partition` is run as several, a slab of rows at a time and in the same scratch. The whole index
// is checked first, since one slab writes before the next is read.
//
// Chosen for a full index whose rows are too long for `owned`.
#include "cuda/scatter.h"
#include "cuda/scatter_job.cuh"

namespace torchops::cuda {

void run(const ScatterJob& job, const SlabPlan& plan, Scratch scratch, const Context& context) {
  auto* flag = scratch.at<int32_t>(plan.flag_at);
  check(job.prior_fault == nullptr ? cudaMemsetAsync(flag, 0, sizeof(int32_t), context.stream)
                                   : cudaMemcpyAsync(flag, job.prior_fault, sizeof(int32_t),
                                                     cudaMemcpyDeviceToDevice, context.stream));
  const ScatterIndex& index = job.index;
  check_index(job.op, index, 0, flag, context);

  const auto from_row = [&](Rows rows, int64_t row) {
    if (rows.data != nullptr)
      rows.data = static_cast<char*>(rows.data) + row * rows.row_stride * job.element_bytes;
    return rows;
  };
  for (int64_t first = 0; first < index.outer; first += plan.rows) {
    ScatterProblem slab = job;
    slab.prior_fault = flag;
    slab.index.outer = lesser(plan.rows, index.outer - first);
    slab.index.values.data = static_cast<const char*>(index.values.data) +
                             first * index.outer_stride * (index.values.wide ? 8 : 4);
    slab.src = from_row(job.src, first * index.length * index.inner);
    slab.self = from_row(job.self, first * index.slots * index.inner);
    slab.out = from_row(job.out, first * index.slots * index.inner);
    run(ScatterJob(slab, context), plan.slab, scratch, context);
  }
}

}  // namespace torchops::cuda
