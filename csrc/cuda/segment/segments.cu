// Routes a segment reduction, and runs the problems that bring their own groups.
#include "cuda/segment/segments.cuh"

#include "cuda/scatter/index_checks.h"
#include "cuda/segment/scalar_groups.h"

namespace torchops::cuda {
namespace {

using geometry::kSegmentThreads;

__global__ void enlist(const __grid_constant__ ScatterJob job, Segments segments) {
  const int64_t number = int64_t{blockIdx.x} * kSegmentThreads + threadIdx.x;
  // Offsets that failed their check could describe more long groups than there is room for.
  if (number >= segments.groups || job.failed_earlier()) return;
  const Group group = segments.list[number];
  segments.enlist_if_long(number, group.end - group.begin);
}

}  // namespace

void enlist_long_groups(const ScatterJob& job, const Segments& segments, const Context& context) {
  if (segments.long_blocks == 0) return;
  launch<enlist>(context, {dim3(ceil_div(segments.groups, kSegmentThreads)), kSegmentThreads}, job,
                 segments);
}

void reduce_segments(const ScatterJob& job, const Segments& segments, const Context& context) {
  switch (combine_of(job)) {
    case Combine::FloatSum:
      return sum_float_segments(job, segments, context);
    case Combine::Product:
      return multiply_segments(job, segments, context);
    default:
      return reduce_segments_by_bits(job, segments, context);
  }
}

void run(const ScatterJob& job, const SegmentPlan& plan, Scratch scratch, const Context& context) {
  Segments segments(job, plan, scratch);
  segments.list = GroupList::of_offsets(job.groups.offsets, job.groups.order);
  scratch.clear(plan.cleared_bytes, context);
  if (sums_scalars_by_warp(job, plan)) {
    sum_scalar_groups(job, segments, context);
    segments.short_blocks = segments.first_short_block = 0;
    segments.starts_early = true;
  } else {
    if (job.source_limit > 0) {
      const ScatterIndex sources{
          .values = job.source_rows, .length = job.index.updates(), .slots = job.source_limit};
      check_index(job.source_op, sources, 0, &segments.header->fault, context);
    }
    enlist_long_groups(job, segments, context);
  }
  reduce_segments(job, segments, context);
}

}  // namespace torchops::cuda
