// Blocks sum their samples in intervals. One block does a small call; otherwise a second launch
// merges the blocks' sums. The last block redoes a result that is not proved.
#include "cuda/common/grid_stride.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/common/shuffle.cuh"
#include "cuda/loss/loss.h"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;
// One block takes as long for so many batches of loads as a second launch does.
constexpr int kOneBlockMaxBatches = 2;
constexpr int kBlocksPerMultiprocessor = 2;

int blocks_for(const NllProblem& problem, const Context& context) {
  const int64_t batches = ceil_div(problem.samples, kThreads * kLoadsInFlight);
  if (batches <= kOneBlockMaxBatches) return 1;
  return static_cast<int>(
      lesser<int64_t>(batches, kBlocksPerMultiprocessor * context.limits.multiprocessors));
}

// For a whole warp. Most limbs are zero in every lane.
template <typename Term>
__device__ __noinline__ void add_to_shared(ExactSum<Term>& total, const ExactSum<Term>& mine) {
  for (int i = 0; i < ExactSum<Term>::kLimbs; ++i) {
    int64_t limb = mine.limbs[i];
    if (!__any_sync(kAllLanes, limb != 0)) continue;
    for (int distance = 1; distance < kWarp; distance *= 2) limb += shuffle_xor(limb, distance);
    if (threadIdx.x % kWarp == 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(total.limbs + i), limb);
    }
  }
  if (mine.specials != 0) atomicOr(&total.specials, mine.specials);
}

template <typename T>
using RunningSums = NllSums<T, RunningSum>;

// Adds this thread's samples, if `blocks` share them. Returns one with a bad label, or -1.
template <typename T, typename Sums>
__device__ __forceinline__ int64_t add_samples(const NllProblem& problem, int blocks, Sums& sums) {
  int64_t bad_sample = -1;
  for (int64_t first = int64_t{blockIdx.x} * kThreads * kLoadsInFlight + threadIdx.x;
       first < problem.samples; first += int64_t{blocks} * kThreads * kLoadsInFlight) {
    int64_t labels[kLoadsInFlight];
    T scores[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t sample = first + i * kThreads;
      labels[i] = sample < problem.samples ? problem.labels[sample] : problem.ignored;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      scores[i] = problem.score<T>(first + i * kThreads, labels[i]);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (bad_sample < 0 && problem.is_bad(labels[i])) bad_sample = first + i * kThreads;
      sums.losses.add(problem.term(labels[i], scores[i]));
      sums.weights.add(problem.weight<T>(labels[i]));
    }
  }
  return bad_sample;
}

// For the only block of its launch. Thread 0 has `sums`, of all samples.
template <typename T>
__device__ __noinline__ void finish_exactly(const NllProblem& problem, RunningSums<T> sums) {
  __shared__ NllSums<T> total;
  bool is_known = false;
  if (threadIdx.x == 0) {
    total = {};
    is_known = sums.losses.try_add_to(total.losses) && sums.weights.try_add_to(total.weights);
    if (!is_known) total = {};
  }
  if (!__syncthreads_or(is_known)) {
    NllSums<T> mine{};
    add_samples<T>(problem, 1, mine);
    add_to_shared(total.losses, mine.losses);
    add_to_shared(total.weights, mine.weights);
    __syncthreads();
  }
  if (threadIdx.x == 0) problem.finish(total);
}

// For the whole block: finishes the call if it is the only block, or else leaves a partial sum.
template <typename T>
__device__ __forceinline__ void end_block(const NllProblem& problem, RunningSums<T> sums,
                                          RunningSums<T>* partials) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ RunningSums<T> of_warps[kWarps];
  for (int distance = 1; distance < kWarp; distance *= 2) sums.merge(shuffle_xor(sums, distance));
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sums;
  __syncthreads();
  if (threadIdx.x < kWarp) {
    sums = of_warps[threadIdx.x % kWarps];
    for (int distance = 1; distance < kWarps; distance *= 2)
      sums.merge(shuffle_xor(sums, distance));
  }
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) partials[blockIdx.x] = sums;
  } else if (__syncthreads_or(threadIdx.x == 0 && !problem.try_finish(sums))) {
    finish_exactly(problem, sums);
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads, kBlocksPerMultiprocessor) void sum_samples(
    const __grid_constant__ NllProblem problem, RunningSums<T>* partials, FaultRecord* fault) {
  RunningSums<T> sums{};
  const int64_t bad_sample = add_samples<T>(problem, gridDim.x, sums);
  if (bad_sample >= 0) report_fault(fault, problem.fault(bad_sample));
  end_block(problem, sums, partials);
}

template <typename T>
__global__ __launch_bounds__(kThreads) void merge_blocks(const __grid_constant__ NllProblem problem,
                                                         RunningSums<T>* partials, int count) {
  RunningSums<T> sums{};
  for (int i = threadIdx.x; i < count; i += kThreads) sums.merge(partials[i]);
  end_block(problem, sums, partials);
}

template <typename T>
__global__ void write_samples(const __grid_constant__ NllProblem problem, FaultRecord* fault) {
  for (int64_t sample = first_thread(); sample < problem.samples; sample += all_threads()) {
    if (!problem.write_sample<T>(sample)) report_fault(fault, problem.fault(sample));
  }
}

}  // namespace

int64_t nll_scratch_bytes(const NllProblem& problem, const Context& context) {
  const int blocks = blocks_for(problem, context);
  if (blocks == 1) return 0;
  return blocks * sizeof(RunningSums<float>);
}

void sum_nll(const NllProblem& problem, void* scratch, const Context& context) {
  const int blocks = blocks_for(problem, context);
  visit_float(problem.dtype, [&]<typename T>(T) {
    auto* partials = static_cast<RunningSums<T>*>(scratch);
    launch<sum_samples<T>>(context, {dim3(blocks), kThreads}, problem, partials, context.fault);
    if (blocks > 1) launch<merge_blocks<T>>(context, {1, kThreads}, problem, partials, blocks);
  });
}

void write_nll_samples(const NllProblem& problem, const Context& context) {
  visit_float(problem.dtype, [&]<typename T>(T) {
    launch<write_samples<T>>(context, grid_for(problem.samples), problem, context.fault);
  });
}

}  // namespace torchops::cuda
