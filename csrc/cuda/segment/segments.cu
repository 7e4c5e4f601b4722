// Routes a segment reduction.
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {
namespace {

using geometry::kSegmentThreads;

__global__ void enlist(const __grid_constant__ ScatterJob job, Segments segments) {
  if (job.failed_earlier()) return;
  segments.enlist_long_groups(int64_t{blockIdx.x} * kSegmentThreads + threadIdx.x,
                              int64_t{gridDim.x} * kSegmentThreads);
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

}  // namespace torchops::cuda
