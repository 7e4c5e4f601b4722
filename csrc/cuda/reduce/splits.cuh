// The launches that complete a split reduction where its last blocks do not. One merges the
// partial results. Where results need a proof, another redoes the unproved outputs, again across
// the whole device; its blocks leave at once when there are none.
#pragma once

#include "cuda/reduce/merge.cuh"

namespace torchops::cuda {

// Fewer terms would not repay a block's table.
inline constexpr int64_t kRedoMinTermsPerBlock = 512;

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads) void merge_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer) {
  __shared__ typename Reducer::State shared[kReduceThreads];
  merge_outputs(job, reducer, int64_t{blockIdx.x} * job.merge_width.count, job.problem.outputs,
                shared);
}

// Adds `sum` to the output's pending sum, whose `additions` count those of `blocks` that have done
// so. For the last of them returns true, with the total in `sum`.
template <typename Sum>
__device__ bool join_pending(Sum& pending, Sum& sum, unsigned blocks) {
  auto* limbs = reinterpret_cast<unsigned long long*>(pending.limbs);
  sum.carry();
#pragma unroll 1
  for (int i = 0; i < Sum::kLimbs; ++i) {
    if (sum.limbs[i] != 0) atomicAdd(limbs + i, static_cast<unsigned long long>(sum.limbs[i]));
  }
  if (sum.specials != 0) atomicOr(&pending.specials, sum.specials);
  __threadfence();
  if (atomicAdd(&pending.additions, 1U) + 1 != blocks) return false;
  __threadfence();
  for (int i = 0; i < Sum::kLimbs; ++i) {
    sum.limbs[i] = static_cast<int64_t>(__ldcg(limbs + i));
  }
  sum.specials = __ldcg(&pending.specials);
  return true;
}

// An output is stored only after all its blocks have joined, and so have seen it unproved.
template <typename Sum>
__global__ __launch_bounds__(kReduceThreads, kReduceBlocksPerMultiprocessor) void redo_kernel(
    const __grid_constant__ ReduceJob job, int64_t terms_per_block) {
  __shared__ RedoMemory<Sum> shared;
  ExactRedo<Sum> redo(job, &shared);
  const int64_t first_term = blockIdx.y * terms_per_block;
  redo.sum_unproved(int64_t{blockIdx.x} * kWarp, job.problem.outputs, first_term,
                    lesser(first_term + terms_per_block, job.problem.terms),
                    [&](int64_t output, Sum& sum) {
                      if (join_pending(static_cast<Sum*>(job.pending)[output], sum, gridDim.y)) {
                        redo.store(output, sum);
                      }
                    });
}

template <typename Reducer>
void launch_merge(const ReduceJob& job, const Reducer& reducer, const Context& context) {
  const auto blocks = static_cast<unsigned>(ceil_div(job.problem.outputs, job.merge_width.count));
  launch<merge_kernel<Reducer>>(context, {blocks, kReduceThreads}, job, reducer);
}

template <typename Sum>
void launch_redo(const ReduceJob& job, const Context& context) {
  const int64_t tiles = ceil_div(job.problem.outputs, kWarp);
  const int64_t wave = int64_t{context.limits.multiprocessors} * kReduceBlocksPerMultiprocessor;
  const int64_t terms_per_block = round_up(
      ceil_div(job.problem.terms, greater<int64_t>(wave / tiles, 1)), kRedoMinTermsPerBlock);
  const dim3 blocks(static_cast<unsigned>(tiles),
                    static_cast<unsigned>(ceil_div(job.problem.terms, terms_per_block)));
  launch<redo_kernel<Sum>>(context, {blocks, kReduceThreads}, job, terms_per_block);
}

}  // namespace torchops::cuda
