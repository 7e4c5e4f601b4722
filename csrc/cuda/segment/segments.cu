// Routes a gather, and runs the problems that bring their own groups.
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {
namespace {

using geometry::kGatherThreads;

__global__ void enlist(const __grid_constant__ ScatterJob job, Gather gather) {
  const int64_t number = int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  // Offsets that failed their check could describe more long groups than there is room for.
  if (number >= gather.groups || job.failed_earlier()) return;
  const Group group = gather.list[number];
  gather.enlist_if_long(number, group.end - group.begin);
}

}  // namespace

void enlist_long_groups(const ScatterJob& job, const Gather& gather, const Context& context) {
  if (gather.long_blocks == 0) return;
  launch<enlist>(context, {dim3(ceil_div(gather.groups, kGatherThreads)), kGatherThreads}, job,
                 gather);
}

void gather_groups(const ScatterJob& job, const Gather& gather, const Context& context) {
  switch (combine_of(job)) {
    case Combine::FloatSum:
      return gather_float_sums(job, gather, context);
    case Combine::Product:
      return gather_products(job, gather, context);
    default:
      return gather_by_bits(job, gather, context);
  }
}

void run(const ScatterJob& job, const GatherPlan& plan, Scratch scratch, const Context& context) {
  Gather gather(job, plan, scratch);
  gather.list = GroupList::of_offsets(job.groups.offsets, job.groups.order);
  scratch.clear(plan.cleared_bytes, context);
  enlist_long_groups(job, gather, context);
  gather_groups(job, gather, context);
}

}  // namespace torchops::cuda
