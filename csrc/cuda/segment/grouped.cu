// Runs the problems that bring their own groups. One launch does all that must come before the
// reduction, since the host's time for each is most of a small call.
#include "cuda/segment/grouped.cuh"

#include "core/problem/offsets.h"
#include "cuda/common/staged_launch.cuh"
#include "cuda/segment/scalar_groups.h"

namespace torchops::cuda {
namespace {

constexpr int kPrepareThreads = 1024, kPrepareItemsPerThread = 4;

// For a whole grid, whose header is being cleared. Returns whether all offsets are good.
__device__ __forceinline__ bool check_offsets(const ScatterJob& job, const Segments& segments,
                                              int64_t thread, int64_t threads) {
  const IntArray offsets = job.groups.offsets;
  int64_t bad = -1;
  bool has_long_groups = false;
#pragma unroll 4
  for (int64_t position = thread; position <= segments.groups; position += threads) {
    if (is_bad_offset(offsets, position, job.index.updates())) bad = position;
    has_long_groups |= uint64_t(offsets[position]) - uint64_t(offset_before(offsets, position)) >
                       uint64_t(segments.short_rows);
  }
  wait_for_grid();
  if (has_long_groups) segments.header->has_long_groups = 1;
  if (bad >= 0 && atomicExch(&segments.header->bad_offsets, 1) == 0) {
    segments.header->fault = 1;
    report_fault(job.fault, offset_fault(job.source_op, offsets, bad, job.index.updates()));
  }
  wait_for_grid();
  return segments.header->bad_offsets == 0;
}

__global__ __launch_bounds__(kPrepareThreads) void prepare_groups(
    const __grid_constant__ ScatterJob job, const __grid_constant__ Segments segments,
    bool by_warp) {
  const int thread = blockIdx.x * kPrepareThreads + threadIdx.x;
  const int threads = gridDim.x * kPrepareThreads;
  segments.clear_header(thread, threads);
  // Bad offsets could describe more long groups than there is room for.
  if (job.failed_earlier()) return;
  if (job.source_limit == 0) {
    wait_for_grid();
    return segments.enlist_long_groups(thread, threads);
  }
  if (!check_offsets(job, segments, thread, threads)) return;
  if (segments.header->has_long_groups != 0) segments.enlist_long_groups(thread, threads);

  // sum_scalar_groups checks the source rows that it reads, which spares a pass if they are all.
  const int64_t updates = job.index.updates();
  if (by_warp && segments.header->has_long_groups == 0 && job.groups.offsets[0] == 0 &&
      job.groups.offsets[segments.groups] == updates) {
    return;
  }
  int64_t bad = -1;
#pragma unroll 8
  for (int64_t update = thread; update < updates; update += threads) {
    if (job.is_bad_source(update)) bad = update;
  }
  if (bad >= 0) report_source(job, segments, bad);
}

}  // namespace

void reduce_enlisted_groups(const ScatterJob& job, Segments segments, const Context& context) {
  if (sums_scalars_by_warp(job, segments)) {
    sum_scalar_groups(job, segments, context);
    segments.short_blocks = segments.first_short_block = 0;
    segments.starts_early = true;
  }
  reduce_segments(job, segments, context);
}

void run(const ScatterJob& job, const SegmentPlan& plan, Scratch scratch, const Context& context) {
  Segments segments(job, plan, scratch);
  segments.list = GroupList::of_offsets(job.groups.offsets, job.groups.order);
  const int64_t items = greater(plan.groups, job.source_limit > 0 ? job.index.updates() : 0);
  const int64_t blocks = lesser<int64_t>(ceil_div(items, kPrepareThreads * kPrepareItemsPerThread),
                                         context.limits.multiprocessors);
  launch_together<prepare_groups>(context, {dim3(blocks), kPrepareThreads}, job, segments,
                                  sums_scalars_by_warp(job, plan));
  reduce_enlisted_groups(job, segments, context);
}

}  // namespace torchops::cuda
