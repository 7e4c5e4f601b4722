// Sums of 32- and 64-bit integers, which are the same in any order, added straight to the target.
// Each block first collects a batch in a small cache, so that a busy slot gets one atomic from it.
//
// The index is checked on the way. Integers wrap, so after a bad one the caller's target is
// restored by taking every update back.
//
// Chosen for all but the smallest calls, unless many updates meet in each slot of a large one.
// Needs a flag of scratch for each block, and all its blocks resident at once.
#include "cuda/common/staged_launch.cuh"
#include "cuda/scatter/atomic_plan.h"
#include "cuda/scatter/sum_cache.cuh"

namespace torchops::cuda {
namespace {

using geometry::kAtomicBatch;
using geometry::kAtomicThreads;

// Adds `sign` times every batch that has no bad index, and returns whether this thread met one.
// A thread takes one column of a batch of rows.
template <typename Bits>
__device__ __forceinline__ bool add_updates(const ScatterJob& job, const AtomicPlan& plan,
                                            SumCache<Bits, kAtomicThreads>& cache, Bits sign) {
  auto* target = static_cast<Bits*>(job.out.data);
  const int lane_row = threadIdx.x / plan.strip_width;
  const int lane_column = threadIdx.x % plan.strip_width;
  bool bad = false;
  for (uint32_t tile = blockIdx.x; tile < plan.strips * plan.batches; tile += gridDim.x) {
    const uint32_t strip = plan.by_columns ? tile / plan.batches : tile % plan.strips;
    const int64_t number = plan.by_columns ? tile % plan.batches : tile / plan.strips;
    const uint32_t column = strip * plan.strip_width + lane_column;
    const Batch batch(number * plan.block_rows * kAtomicBatch + lane_row, plan.block_rows,
                      job.index.updates());
    if (batch.has(0) && lane_row < plan.block_rows && column < job.width) {
      Bits values[kAtomicBatch];
      uint32_t keys[kAtomicBatch];
      job.load(batch, column, values);
      const bool good = job.reader.read(batch, keys);
      bad |= !good;
#pragma unroll
      for (int i = 0; i < kAtomicBatch; ++i) {
        if (!good || !batch.has(i)) continue;
        const uint32_t offset = keys[i] * static_cast<uint32_t>(job.out.row_stride) +
                                column * static_cast<uint32_t>(job.out.column_stride);
        cache.add(target, offset, sign * values[i]);
      }
    }
    cache.flush(target);
  }
  return bad;
}

template <typename Bits>
__global__
__launch_bounds__(kAtomicThreads, geometry::kAtomicBlocksPerMultiprocessor) void scatter_atomic(
    const __grid_constant__ ScatterJob job, AtomicPlan plan, int32_t* flags) {
  if (job.failed_earlier()) return abandon(job, blockIdx.x, gridDim.x);
  __shared__ SumCache<Bits, kAtomicThreads> cache;
  for (int entry = threadIdx.x; entry < cache.kEntries; entry += kAtomicThreads) cache.clear(entry);
  __syncthreads();

#pragma unroll 1
  for (Bits sign = 1;; sign = ~Bits{0}) {
    bool bad = __syncthreads_or(add_updates(job, plan, cache, sign));
    if (sign != 1) break;
    if (threadIdx.x == 0) flags[blockIdx.x] = bad;
    wait_for_grid();
    for (int block = threadIdx.x; block < gridDim.x; block += kAtomicThreads) bad |= flags[block];
    if (!__syncthreads_or(bad)) return;
    if (!job.in_place) break;
  }
  abandon(job, blockIdx.x, gridDim.x);
}

}  // namespace

void run(const ScatterJob& job, const AtomicPlan& plan, Scratch scratch, const Context& context) {
  copy_target(job, context);
  const Grid grid{dim3(plan.blocks), kAtomicThreads};
  int32_t* flags = scratch.at<int32_t>(0);
  if (job.element_bytes == 8) {
    launch_together<scatter_atomic<uint64_t>>(context, grid, job, plan, flags);
  } else {
    launch_together<scatter_atomic<uint32_t>>(context, grid, job, plan, flags);
  }
}

}  // namespace torchops::cuda
