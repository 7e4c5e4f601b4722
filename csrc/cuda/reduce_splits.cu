// Completes a reduction whose terms were split across blocks. One kernel merges the partial
// results. For float sums a second redoes the unproved outputs, again across the whole device; its
// blocks leave at once when there are none.
#include <bit>

#include "cuda/reduce_block.cuh"

namespace torchops::cuda {
namespace {

constexpr int kPartialsPerLane = 4;
// Fewer terms would not repay a block's table.
constexpr int64_t kRedoMinTermsPerBlock = 512;

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads) void merge_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer,
    ThreadCount width) {
  using State = typename Reducer::State;
  static_assert(sizeof(State) <= sizeof(BoundedSum<float>) ||
                std::is_same_v<State, BoundedSum<double>>);
  __shared__ State shared[kReduceThreads];
  const int64_t outputs = job.problem.outputs;
  const int splits = job.grid.splits();
  const int lanes = kReduceThreads / width.count;
  int lane = static_cast<int>(threadIdx.x);
  const int64_t output = int64_t{blockIdx.x} * width.count + width.take_from(lane);

  State states[1]{};
  const State* partials = static_cast<const State*>(job.partials) + output;
  for (int start = lane; start < splits && output < outputs; start += kPartialsPerLane * lanes) {
    State batch[kPartialsPerLane]{};
    for (int i = 0; i < kPartialsPerLane; ++i) {
      if (start + i * lanes < splits) batch[i] = partials[(start + i * lanes) * outputs];
    }
    for (const State& partial : batch) reducer.merge(states[0], partial);
  }
  merge_in_block(reducer, states, lane, lanes, width.count, shared);
  if (lane != 0 || output >= outputs) return;

  [[maybe_unused]] const bool proved =
      store_result(job, reducer, job.problem.kept.locate(output), states[0]);
  if constexpr (Reducer::kRedoBytes > 0) {
    if (proved) return;
    reducer.visit_output(
        [&]<typename T>(T) { static_cast<ExactSum<T>*>(job.pending)[output] = {}; });
  }
}

// Adds `sum` to the output's pending sum, whose `additions` count the blocks that have done so.
// For the last of them returns true, with the total in `sum`.
template <typename T>
__device__ bool join_pending(ExactSum<T>& pending, ExactSum<T>& sum) {
  auto* limbs = reinterpret_cast<unsigned long long*>(pending.limbs);
  sum.carry();
#pragma unroll 1
  for (int i = 0; i < ExactSum<T>::kLimbs; ++i) {
    if (sum.limbs[i] != 0) atomicAdd(limbs + i, static_cast<unsigned long long>(sum.limbs[i]));
  }
  if (sum.specials != 0) atomicOr(&pending.specials, sum.specials);
  __threadfence();
  if (atomicAdd(&pending.additions, 1U) + 1 != gridDim.y) return false;
  __threadfence();
  for (int i = 0; i < ExactSum<T>::kLimbs; ++i) {
    sum.limbs[i] = static_cast<int64_t>(__ldcg(limbs + i));
  }
  sum.specials = __ldcg(&pending.specials);
  return true;
}

// An output is stored only after all its blocks have joined, and so have seen it unproved.
template <typename T>
__global__ __launch_bounds__(kReduceThreads, kReduceBlocksPerMultiprocessor) void redo_kernel(
    const __grid_constant__ ReduceJob job, int64_t terms_per_block) {
  __shared__ DigitTable<T> table;
  ExactRedo<T> redo(job, &table);
  const int64_t first_term = blockIdx.y * terms_per_block;
  redo.sum_unproved(int64_t{blockIdx.x} * kWarp, job.problem.outputs, first_term,
                    lesser(first_term + terms_per_block, job.problem.terms),
                    [&](int64_t output, ExactSum<T>& sum) {
                      if (join_pending(static_cast<ExactSum<T>*>(job.pending)[output], sum)) {
                        redo.store(output, sum);
                      }
                    });
}

void redo_unproved(const ReduceJob& job, const Context& context) {
  const int64_t tiles = ceil_div(job.problem.outputs, kWarp);
  const int64_t wave = int64_t{context.limits.multiprocessors} * kReduceBlocksPerMultiprocessor;
  const int64_t terms_per_block = round_up(
      ceil_div(job.problem.terms, greater<int64_t>(wave / tiles, 1)), kRedoMinTermsPerBlock);
  const dim3 blocks(static_cast<unsigned>(tiles),
                    static_cast<unsigned>(ceil_div(job.problem.terms, terms_per_block)));
  visit_float(job.problem.out_type, [&]<typename T>(T) {
    launch<redo_kernel<T>>(context, {blocks, kReduceThreads}, job, terms_per_block);
  });
}

}  // namespace

void finish_splits(const ReduceJob& job, const Context& context) {
  const auto wanted = static_cast<unsigned>(ceil_div(job.grid.splits(), kPartialsPerLane));
  const int width =
      kReduceThreads / lesser(static_cast<int>(std::bit_ceil(wanted)), kReduceThreads);
  const auto blocks = static_cast<unsigned>(ceil_div(job.problem.outputs, width));
  const auto merge = [&]<typename Reducer>(const Reducer& reducer) {
    launch<merge_kernel<Reducer>>(context, {blocks, kReduceThreads}, job, reducer,
                                  ThreadCount::of(width));
  };
  if (is_sum(job.problem.reduction) && is_floating(job.problem.out_type)) {
    // The partial results no longer depend on the input's type.
    visit_casting_reducer(job, merge);
    redo_unproved(job, context);
  } else if (needs_cast(job.problem)) {
    merge(IntegerSum<RawElement>(job));
  } else {
    visit_bits_reducer(job, merge);
  }
}

}  // namespace torchops::cuda
