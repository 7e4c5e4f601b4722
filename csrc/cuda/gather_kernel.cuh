// The gather kernel, for any reducer whose partial results merge in any order.
//
// A thread reduces one vector of columns of a short group in registers. A long group is cut into
// chunks of rows and tiles of columns, which blocks take one at a time; the last block to finish a
// tile merges its chunks. So the time does not depend on how the index is skewed.
//
// A Reducer has a Value and a State, which starts as zeros, and:
//   add(state, value, update)    merge(state, other)
//   finish(job, state, self, count, key, column, result)
// If kIsFloatSum, finish may return false, and the output is redone exactly; add_one(self, term) is
// then a shortcut for a group of one.
#pragma once

#include "cuda/gather.cuh"
#include "cuda/gather_exact.cuh"
#include "cuda/gather_rows.cuh"

namespace torchops::cuda {

template <typename Reducer, int kVector>
struct AddRow {
  const Reducer& reducer;
  typename Reducer::State (&states)[kVector];

  __device__ __forceinline__ void operator()(const Pack<typename Reducer::Value, kVector>& row,
                                             int64_t update) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) reducer.add(states[i], row.values[i], update);
  }
};

template <typename Place>
struct ShortGroup {
  Place key, begin, end;
};

template <typename Reducer, int kVector, typename Place>
__device__ __forceinline__ void gather_short(const ScatterJob& job, const Gather& gather,
                                             const Reducer& reducer) {
  using Value = typename Reducer::Value;
  using Row = Pack<Value, kVector>;
  const auto thread = [&] {
    return int64_t{blockIdx.x - gather.long_blocks} * geometry::kGatherThreads + threadIdx.x;
  };
  const auto groups = static_cast<Place>(gather.groups);
  const auto width = static_cast<Place>(job.width);
  const auto describe = [&](Place number) -> ShortGroup<Place> {
    const GroupList& list = gather.list;
    number = lesser<Place>(number, groups - 1);
    return {list.keys ? entry(list.keys, number) : number, entry(list.begin, number),
            entry(list.end, number)};
  };
  const bool keeps_self = gather.sparse || (job.in_place && job.positions == nullptr);

  auto number = static_cast<Place>(gather.by_vectors.divide(thread()));
  Place column = static_cast<Place>(thread()) * kVector - number * width;
  ShortGroup<Place> next = describe(number);
  RowReader<Value, kVector, Place> reader(job, gather, 1);
  reader.aim(next.begin);
  uint64_t unproved = 0;
#pragma unroll 1
  for (int bit = 0; number < groups; bit += kVector) {
    const ShortGroup<Place> group = next;
    const Place first_column = column;
    number += static_cast<Place>(gather.round_groups);
    column += static_cast<Place>(gather.round_columns);
    if (column >= width) {
      column -= width;
      ++number;
    }
    next = describe(number);

    const Place count = group.end - group.begin;
    const bool skipped =
        count > static_cast<Place>(gather.short_rows) || (count == 0 && keeps_self);
    typename Row::Raw old{};
    if (!skipped && job.self.data != nullptr && (job.include_self || count == 0)) {
      old = Row::load(element_at<Value, kVector>(job.self, group.key, first_column));
    }
    if constexpr (Reducer::kIsFloatSum) {
      if (count == 1 && gather.adds_plainly) {
        const auto term = reader.read_one(first_column, next.begin);
        auto sums = bit_cast<Row>(old);
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          sums.values[i] = Reducer::add_one(sums.values[i], term.values[i]);
        sums.store(element_at<Value, kVector>(job.out, group.key, first_column));
        continue;
      }
    }
    typename Reducer::State states[kVector] = {};
    if (skipped || count == 0) {
      reader.aim(next.begin);
    } else {
      reader.read(group.begin, group.end, first_column, next.begin,
                  AddRow<Reducer, kVector>{reducer, states});
    }
    if (skipped) continue;

    const auto self = bit_cast<Row>(old);
    Row results = self;  // In place, the exact path still needs an unproved element's old value.
    unsigned failed = 0;
    if (count > 0 || job.positions != nullptr) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        Value result;
        if (reducer.finish(job, states[i], self.values[i], count, group.key, first_column + i,
                           result)) {
          results.values[i] = result;
        } else {
          failed |= 1U << i;
        }
      }
    }
    results.store(element_at<Value, kVector>(job.out, group.key, first_column));
    unproved |= uint64_t{failed} << bit;
  }
  // After the loop, where the call costs it no registers.
  if constexpr (Reducer::kIsFloatSum) {
    if (unproved != 0) redo_in_thread<Value>(job, gather, thread(), unproved);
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
template <typename Reducer, int kVector, typename Place>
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
    for_each_row<typename Reducer::Value, kVector, Place>(
        job, gather, tile.begin + threadIdx.x / lanes, geometry::kGatherThreads / lanes, tile.end,
        tile.first_column + first_column, AddRow<Reducer, kVector>{reducer, states});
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

template <typename Reducer, int kVector, typename Place>
__device__ __forceinline__ void gather_long(const ScatterJob& job, const Gather& gather,
                                            const Reducer& reducer) {
  using Value = typename Reducer::Value;
  using State = typename Reducer::State;
  static_assert(sizeof(State) <= geometry::partial_bytes(std::is_same_v<Value, double>));
  __shared__ LongTile tile;
  while (take_long_tile(job, gather, tile)) {
    State state = reduce_chunk<Reducer, kVector, Place>(job, gather, reducer, tile);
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

template <typename Reducer, int kVector, typename Place>
__global__ __launch_bounds__(
    geometry::kGatherThreads,
    geometry::gather_blocks_per_multiprocessor(
        sizeof(typename Reducer::State) *
        kVector)) void gather_kernel(const __grid_constant__ ScatterJob job,
                                     const __grid_constant__ Gather gather, const Reducer reducer) {
  if (gather.header->fault != 0 || job.failed_earlier()) return abandon(job, blockIdx.x, gridDim.x);
  if (blockIdx.x >= gather.long_blocks) {
    gather_short<Reducer, kVector, Place>(job, gather, reducer);
  } else if (gather.header->tasks > 0) {
    gather_long<Reducer, kVector, Place>(job, gather, reducer);
  }
}

template <typename Reducer>
void launch_gather(const ScatterJob& job, const Gather& gather, const Reducer& reducer,
                   const Context& context) {
  constexpr int kVector = geometry::full_vector(sizeof(typename Reducer::Value));
  if (!gather.narrow) {
    launch<gather_kernel<Reducer, 1, int64_t>>(context, gather.grid(), job, gather, reducer);
  } else if (gather.vector == 1) {
    launch<gather_kernel<Reducer, 1, uint32_t>>(context, gather.grid(), job, gather, reducer);
  } else {
    launch<gather_kernel<Reducer, kVector, uint32_t>>(context, gather.grid(), job, gather, reducer);
  }
}

}  // namespace torchops::cuda
