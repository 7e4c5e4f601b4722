// The gather kernel, for any reducer whose partial results merge in any order.
//
// A thread reduces one vector of columns of a short group in registers. A long group is cut into
// chunks of rows and tiles of columns, which blocks take one at a time; the last block to finish a
// tile merges its chunks. So the time does not depend on how the index is skewed.
//
// A Reducer has a Value and a State, which starts as zeros, and:
//   add(state, value, update)    merge(state, other)
//   finish(job, state, self, count, key, column, result)
// If kIsFloatSum, finish may return false, and the output is redone exactly.
#pragma once

#include "cuda/gather.cuh"
#include "cuda/gather_exact.cuh"
#include "cuda/gather_rows.cuh"

namespace torchops::cuda {

template <typename Reducer, int kVector>
__device__ __forceinline__ void accumulate(const ScatterJob& job, const Gather& gather,
                                           const Reducer& reducer, int64_t first, int step,
                                           int64_t end, int64_t column,
                                           typename Reducer::State (&states)[kVector]) {
  using Value = typename Reducer::Value;
  for_each_row<Value, kVector>(job, gather.list.order, first, step, end, column,
                               [&](const Pack<Value, kVector>& row, int64_t update) {
#pragma unroll
                                 for (int i = 0; i < kVector; ++i) {
                                   reducer.add(states[i], row.values[i], update);
                                 }
                               });
}

template <typename Reducer, int kVector>
__device__ __forceinline__ void gather_short(const ScatterJob& job, const Gather& gather,
                                             const Reducer& reducer, int64_t thread) {
  using Value = typename Reducer::Value;
  using Row = Pack<Value, kVector>;
  const int64_t number = gather.by_vectors.divide(thread);
  if (number >= gather.groups) return;
  const int64_t column = thread * kVector - number * job.width;
  const Group group = gather.list[number];
  const int64_t count = group.end - group.begin;
  const bool keeps_self = gather.sparse || (job.in_place && job.positions == nullptr);
  if (count > gather.short_rows || (count == 0 && keeps_self)) return;

  typename Row::Raw old{};
  if (job.self.data != nullptr && (job.include_self || count == 0)) {
    old = Row::load(job.self.at<Value>(group.key, column));
  }
  typename Reducer::State states[kVector] = {};
  accumulate(job, gather, reducer, group.begin, 1, group.end, column, states);

  const auto self = bit_cast<Row>(old);
  Row results;
  unsigned unproved = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (!reducer.finish(job, states[i], self.values[i], count, group.key, column + i,
                        results.values[i])) {
      unproved |= 1U << i;
      results.values[i] = self.values[i];  // In place, the exact path still needs it.
    }
  }
  results.store(job.out.at<Value>(group.key, column));
  if constexpr (Reducer::kIsFloatSum) {
    if (unproved != 0) redo_in_thread<Value>(job, gather, number, column, unproved);
  }
}

template <typename State>
__device__ __forceinline__ State shuffle_xor(const State& state, int lane_mask) {
  auto words = bit_cast<Pack<uint32_t, sizeof(State) / 4>>(state);
#pragma unroll
  for (uint32_t& word : words.values) word = __shfl_xor_sync(kAllLanes, word, lane_mask);
  return bit_cast<State>(words);
}

// Reduces the tile's rows of one chunk. Thread c gets the state of the tile's column c.
template <typename Reducer, int kVector>
__device__ __forceinline__ typename Reducer::State reduce_chunk(const ScatterJob& job,
                                                                const Gather& gather,
                                                                const Reducer& reducer,
                                                                const LongTile& tile) {
  using State = typename Reducer::State;
  constexpr int kWarps = geometry::kGatherThreads / kWarp;
  __shared__ State warp_states[kWarps][lesser(kWarp * kVector, geometry::kMaxTileColumns)];

  const int lanes = gather.tile_lanes;
  const int first_column = threadIdx.x % lanes * kVector;
  State states[kVector] = {};
  if (first_column < tile.columns) {
    accumulate(job, gather, reducer, tile.begin + threadIdx.x / lanes,
               geometry::kGatherThreads / lanes, tile.end, tile.first_column + first_column,
               states);
  }
  for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
    for (State& state : states) reducer.merge(state, shuffle_xor(state, distance));
  }
  if (threadIdx.x % kWarp < lanes) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      warp_states[threadIdx.x / kWarp][first_column + i] = states[i];
  }
  __syncthreads();
  State merged{};
  if (threadIdx.x < tile.columns) {
#pragma unroll 2
    for (int warp = 0; warp < kWarps; ++warp) reducer.merge(merged, warp_states[warp][threadIdx.x]);
  }
  return merged;
}

template <typename Reducer, int kVector>
__device__ __forceinline__ void gather_long(const ScatterJob& job, const Gather& gather,
                                            const Reducer& reducer) {
  using Value = typename Reducer::Value;
  using State = typename Reducer::State;
  static_assert(sizeof(State) <= geometry::partial_bytes(std::is_same_v<Value, double>));
  __shared__ LongTile tile;
  while (take_long_tile(job, gather, tile)) {
    State state = reduce_chunk<Reducer, kVector>(job, gather, reducer, tile);
    const bool has_column = threadIdx.x < tile.columns;
    if (tile.chunks > 1) {
      const int stride = gather.tile_lanes * kVector;
      State* partials = static_cast<State*>(gather.partials) + tile.first_partial * stride;
      if (has_column) partials[tile.chunk * stride + threadIdx.x] = state;
      if (!is_last_to_arrive(gather.arrivals + tile.first_partial, tile.chunks)) continue;
      state = {};
#pragma unroll 4
      for (int chunk = 0; has_column && chunk < tile.chunks; ++chunk) {
        reducer.merge(state, partials[chunk * stride + threadIdx.x]);
      }
    }

    bool proved = true;
    if (has_column) {
      const Group& group = tile.group;
      const int64_t column = tile.first_column + threadIdx.x;
      Value result;
      proved = reducer.finish(job, state, job.old_value<Value>(group.key, column),
                              group.end - group.begin, group.key, column, result);
      if (proved) *job.out.at<Value>(group.key, column) = result;
    }
    if constexpr (Reducer::kIsFloatSum) {
      if (__syncthreads_or(!proved)) redo_tile<Value>(job, gather, tile, !proved);
    }
  }
}

// Four blocks fit on a multiprocessor unless a thread's states need the registers.
template <typename Reducer, int kVector>
__global__ __launch_bounds__(geometry::kGatherThreads,
                             sizeof(typename Reducer::State) * kVector > 64
                                 ? 3
                                 : 4) void gather_kernel(const __grid_constant__ ScatterJob job,
                                                         const __grid_constant__ Gather gather,
                                                         const Reducer reducer) {
  if (gather.header->fault != 0 || job.failed_earlier()) return abandon(job, blockIdx.x, gridDim.x);
  const int64_t short_block = int64_t{blockIdx.x} - gather.long_blocks;
  if (short_block >= 0) {
    gather_short<Reducer, kVector>(job, gather, reducer,
                                   short_block * geometry::kGatherThreads + threadIdx.x);
  } else if (gather.header->tasks > 0) {
    gather_long<Reducer, kVector>(job, gather, reducer);
  }
}

template <typename Reducer>
void launch_gather(const ScatterJob& job, const Gather& gather, const Reducer& reducer,
                   const Context& context) {
  constexpr int kVector = geometry::full_vector(sizeof(typename Reducer::Value));
  if (gather.vector == 1) {
    launch<gather_kernel<Reducer, 1>>(context, gather.grid(job), job, gather, reducer);
  } else {
    launch<gather_kernel<Reducer, kVector>>(context, gather.grid(job), job, gather, reducer);
  }
}

}  // namespace torchops::cuda
