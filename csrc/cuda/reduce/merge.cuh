// Merges the partial results of a reduction that was split across blocks.
//
// Where a tile has few of them, its last block to finish does so, which saves a launch. The blocks
// count their arrivals in a counter that the last one leaves at zero. Every stream has counters of
// its own, so they need no clearing.
#pragma once

#include "cuda/reduce/block.cuh"

namespace torchops::cuda {

static __device__ unsigned arrivals[kMaxCountingStreams][kMaxCountedTiles];

template <typename Reducer>
inline constexpr size_t kMergeBytes = kReduceThreads * sizeof(typename Reducer::State);

template <typename Reducer, typename State = typename Reducer::State>
__device__ void store_partial(const ReduceJob& job, int64_t output, State state) {
  static_assert(sizeof(State) <= sizeof(BoundedSum<float>) ||
                    std::is_same_v<State, BoundedSum<double>> || Reducer::kShifts,
                "the planner sizes the partial results");
  if constexpr (Reducer::kHasPosition) state.position += job.first_position();
  const int64_t split = blockIdx.z * gridDim.y + blockIdx.y;
  static_cast<State*>(job.partials)[split * job.problem.outputs + output] = state;
}

// From L2, where other blocks' stores are seen.
template <typename State>
__device__ State load_partial(const State* partial) {
  using Word = std::conditional_t<sizeof(State) == kPackBytes, Pack, BitsOf<State>>;
  struct {
    Word at[sizeof(State) / sizeof(Word)];
  } words;
  const auto* source = reinterpret_cast<const Word*>(partial);
  for (Word& word : words.at) word = __ldcg(source++);
  return bit_cast<State>(words);
}

// By a whole block: stores up to job.merge_width outputs from `first` on, below `end`. Returns
// false to a thread whose output is unproved and is not left to a later launch.
template <typename Reducer, typename State = typename Reducer::State>
__device__ bool merge_outputs(const ReduceJob& job, const Reducer& reducer, int64_t first,
                              int64_t end, State* shared) {
  const int splits = job.grid.splits();
  const int lanes = job.merge_lanes;
  int lane = static_cast<int>(threadIdx.x);
  const int64_t output = first + job.merge_width.take_from(lane);
  if (lane >= lanes || output >= end) lane = lanes;

  State states[1]{};
  const State* partials = static_cast<const State*>(job.partials) + output;
#pragma unroll 1
  for (int start = lane; lane < lanes && start < splits; start += kPartialsPerLane * lanes) {
    State batch[kPartialsPerLane]{};
    for (int i = 0; i < kPartialsPerLane; ++i) {
      const int split = start + i * lanes;
      if (split < splits) batch[i] = load_partial(partials + split * job.problem.outputs);
    }
    for (const State& partial : batch) reducer.merge(states[0], partial);
  }
  merge_in_block(reducer, states, lane, lanes, job.merge_width.count, shared);
  if (lane != 0) return true;
  set_shift(job, reducer, states[0], output);
  if (store_result(job, reducer, job.problem.kept.locate(output), states[0])) return true;
  if constexpr (Reducer::kRedoBytes > 0) {
    if (job.pending == nullptr) return false;
    reducer.visit_output(
        [&]<typename T>(T) { static_cast<ExactOf<Reducer, T>*>(job.pending)[output] = {}; });
  }
  return true;
}

// By a whole block, after store_partial. Returns as merge_outputs does.
template <typename Reducer>
__device__ __noinline__ bool merge_if_last(const ReduceJob& job, const Reducer& reducer,
                                           void* shared) {
  if (job.stream_slot < 0) return true;
  __threadfence();
  __syncthreads();
  const auto others = static_cast<unsigned>(job.grid.splits() - 1);
  const bool is_last =
      threadIdx.x == 0 && atomicInc(&arrivals[job.stream_slot][blockIdx.x], others) == others;
  if (!__syncthreads_or(is_last)) return true;
  __threadfence();
  bool proved = true;
  const int64_t end = job.end_output();
  for (int64_t first = job.first_output(); first < end; first += job.merge_width.count) {
    proved &=
        merge_outputs(job, reducer, first, end, static_cast<typename Reducer::State*>(shared));
    __syncthreads();
  }
  return proved;
}

}  // namespace torchops::cuda
