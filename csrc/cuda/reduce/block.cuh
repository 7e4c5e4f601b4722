// The steps of a block that the reduction strategies share: finding a thread's share, merging a
// team's states, and storing results.
#pragma once

#include "cuda/common/shuffle.cuh"
#include "cuda/reduce/reducers.cuh"

namespace torchops::cuda {

// Where each block loads only once, more blocks must be resident to keep memory busy. A Turing
// multiprocessor has room for four.
#if __CUDA_ARCH__ >= 800
inline constexpr int kBriefBlocksPerMultiprocessor = 5;
#else
inline constexpr int kBriefBlocksPerMultiprocessor = kReduceBlocksPerMultiprocessor;
#endif

// What redoes a reducer's unproved results of type T.
template <typename Reducer, typename T>
using ExactOf = typename Reducer::template Exact<T>;

// Shared memory for kBytes of a kernel's own and, once those are done with, for the exact redo.
template <typename Reducer, size_t kBytes>
struct alignas(kPackBytes) BlockMemory {
  char bytes[greater<size_t>(kBytes, Reducer::kRedoBytes)];

  template <typename T>
  __device__ T* as() {
    return reinterpret_cast<T*>(bytes);
  }
};

// A thread's place in a ReduceGrid, where it takes kColumns outputs. A kernel finds it anew after
// its main loop, which costs less than spilling the registers that would hold it.
template <int kColumns>
struct Share {
  int term_lane, run_lane;
  bool active;
  int64_t output;

  __device__ explicit Share(const ReduceJob& job) {
    const ReduceGrid& grid = job.grid;
    int team;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(team));  // volatile, so nothing is kept in registers
    const int column = grid.width.take_from(team);
    term_lane = grid.term_lanes.take_from(team);
    run_lane = grid.run_lanes.take_from(team);
    output = job.first_output() + (team * grid.width.count + column) * kColumns;
    active = team < grid.teams && output < job.problem.outputs;
  }

  // Within its team. A thread that has no output gets the number of lanes.
  __device__ int lane(const ReduceGrid& grid) const {
    return active ? run_lane * grid.term_lanes.count + term_lane : grid.lanes();
  }

  // Calls visit(offset, count) for this block's part of each of this thread's runs.
  template <typename Visit>
  __device__ void for_each_run(const ReduceJob& job, Visit visit) const {
    if (!active) return;
    const ReduceGrid& grid = job.grid;
    const Axes& reduced = job.problem.reduced;
    const int64_t base =
        job.problem.kept.locate(output).in + job.first_position() * reduced[0].stride;
    const int count = blockIdx.y + 1 < gridDim.y ? grid.terms_per_split : grid.terms_in_last_split;
    const int runs = blockIdx.z + 1 < gridDim.z ? grid.runs_per_split : grid.runs_in_last_split;
#pragma unroll 1
    for (int run = run_lane; run < runs; run += grid.run_lanes.count) {
      const int64_t number = int64_t{grid.runs_per_split} * blockIdx.z + run;
      visit(reduced.count == 1 ? base : base + reduced.locate(number, 1).in, count);
    }
  }
};

// Readies the state of an output.
template <typename Reducer>
__device__ void set_shift(const ReduceJob& job, const Reducer& reducer,
                          typename Reducer::State& state, int64_t output) {
  if constexpr (Reducer::kShifts) {
    state.set_shift(reducer.shift_of(job, job.problem.kept.locate(output)));
  }
}

// By a whole warp. Every aligned group of `lanes` lanes, a power of two, gets its merged state.
template <typename Reducer, typename State>
__device__ void merge_in_warp(const Reducer& reducer, State& state, int lanes) {
#pragma unroll 1
  for (int step = 1; step < lanes; step *= 2) reducer.merge(state, shuffle_xor(state, step));
}

// By a whole block. Lane 0 of each team gets the merged states of its `lanes` lanes, which lie
// `spacing` threads apart. A thread outside every team passes lane = lanes.
template <typename Reducer, typename State, int kStates>
__device__ void merge_in_block(const Reducer& reducer, State (&states)[kStates], int lane,
                               int lanes, int spacing, State* shared) {
  State* mine = shared + threadIdx.x;
#pragma unroll 1
  for (int alive = lanes; alive > 1;) {
    const int half = (alive + 1) / 2;
    if (lane >= half && lane < alive) {
      for (int i = 0; i < kStates; ++i) mine[i * kReduceThreads] = states[i];
    }
    __syncthreads();  // Each thread writes once, so one barrier a step is enough.
    if (lane + half < alive) {
      for (int i = 0; i < kStates; ++i) {
        reducer.merge(states[i], mine[i * kReduceThreads + half * spacing]);
      }
    }
    alive = half;
  }
}

// Adds one element to each state.
template <typename Reducer, typename State, typename Element, int kCount>
__device__ void add_across(const Reducer& reducer, State (&states)[kCount],
                           Element (&elements)[kCount], int position) {
  if constexpr (kCount > 1 && requires { reducer.alter(elements); }) {
    reducer.alter(elements);
    for (int i = 0; i < kCount; ++i) states[i].add_real(widened(elements[i]));
  } else {
    for (int i = 0; i < kCount; ++i) reducer.add(states[i], elements[i], position);
  }
}

// Between the batches of a long loop.
template <typename State>
__device__ void keep_tight(State& state) {
  if constexpr (requires { state.carry(); }) state.carry();
}

// Returns whether the result is proved.
template <typename Reducer>
__device__ bool store_result(const ReduceJob& job, const Reducer& reducer, Offsets offsets,
                             const typename Reducer::State& state) {
  const Outcome outcome = reducer.finish(job, state, offsets.in);
  store_bits(job.problem.out, offsets.out, job.out_bytes, outcome.bits);
  if constexpr (Reducer::kHasPosition) job.problem.positions[offsets.out] = outcome.position;
  return outcome.proved;
}

// The last step of every thread of a block that stores results itself.
template <typename Reducer>
__device__ void redo_if_unproved(const ReduceJob& job, const Reducer& reducer, bool proved,
                                 void* shared) {
  if constexpr (Reducer::kRedoBytes > 0) {
    if (__syncthreads_and(proved)) return;
    reducer.visit_output(
        [&]<typename T>(T) { redo_block_outputs<ExactOf<Reducer, T>>(job, shared); });
  }
}

}  // namespace torchops::cuda
