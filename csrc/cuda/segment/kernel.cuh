// The segment kernel, for any source of terms and any reducer whose partial results merge in any
// order.
//
// A thread reduces one vector of columns of a short group in registers. A long group is cut into
// chunks of rows and tiles of columns, which blocks take one at a time; the last block to finish a
// tile merges its chunks. So the time does not depend on how the index is skewed.
//
// A Reducer has a Value and a State, which starts as zeros, and:
//   add(state, value, update)    merge(state, other)
//   finish(job, state, self, count, key, column, result)
// Only if kNeedsUpdates does it read `update`.
// If kIsFloatSum, finish may return false, and the output is redone exactly; add_one(self, term) is
// then a shortcut for a group of one.
#pragma once

#include "cuda/common/shuffle.cuh"
#include "cuda/segment/redo.cuh"
#include "cuda/segment/rows.cuh"
#include "cuda/segment/runs.cuh"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {

template <typename Reducer, int kVector>
struct AddRow {
  const Reducer& reducer;
  typename Reducer::State (&states)[kVector];

  template <typename Term>
  __device__ __forceinline__ void operator()(const Elements<Term, kVector>& row,
                                             int64_t update) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) reducer.add(states[i], row.values[i], update);
  }
};

template <typename Place>
struct ShortGroup {
  Place key, begin, end;
};

template <typename Reducer, typename Columns, typename Job>
__device__ __forceinline__ void reduce_short_groups(const Job& job, const Segments& segments,
                                                    const Reducer& reducer) {
  using Value = typename Reducer::Value;
  using Place = typename Columns::Place;
  constexpr int kVector = Columns::kVector;
  const auto thread = [&] {
    return (blockIdx.x - segments.first_short_block) * geometry::kSegmentThreads + threadIdx.x;
  };
  const auto groups = static_cast<Place>(segments.claims_groups ? segments.header->claimed.groups
                                                                : segments.groups);
  if (groups == 0) return;
  const auto lanes = static_cast<Place>(segments.vectors);
  const auto describe = [&](Place number) -> ShortGroup<Place> {
    const GroupList& list = segments.list;
    number = lesser<Place>(number, groups - 1);
    return {list.keys ? entry(list.keys, number) : number, entry(list.begin, number),
            entry(list.end, number)};
  };
  const bool keeps_self = segments.sparse || (job.in_place && job.positions == nullptr);

  auto number = static_cast<Place>(segments.by_vectors.divide(thread()));
  Place lane = static_cast<Place>(thread()) - number * lanes;
  ShortGroup<Place> next = describe(number);
  TermReader<Job, Columns> reader(job, segments, 1);
  reader.aim(next.begin);
  // In shared memory, since the loop is short of registers: spilling a value that is still being
  // loaded would make it wait.
  __shared__ uint64_t unproved[geometry::kSegmentThreads];
  unproved[threadIdx.x] = 0;
#pragma unroll 1
  for (int bit = 0; number < groups; bit += kVector) {
    const ShortGroup<Place> group = next;
    const Columns columns(lane, lanes, 0, static_cast<Place>(job.width));
    const auto row_of = [&](const Rows& rows) {
      return row_at(columns.start(rows), group.key, rows.row_stride);
    };
    number += static_cast<Place>(segments.round_groups);
    lane += static_cast<Place>(segments.round_lanes);
    if (lane >= lanes) {
      lane -= lanes;
      ++number;
    }
    next = describe(number);

    const Place count = group.end - group.begin;
    const bool skipped =
        count > static_cast<Place>(segments.short_rows) || (count == 0 && keeps_self);
    typename Columns::Raw old{};
    if (!skipped && job.self.data != nullptr && (job.include_self || count == 0)) {
      old = columns.load(row_of(job.self), job.self);
    }
    if constexpr (Reducer::kIsFloatSum && kHasStoredTerms<Job>) {
      // A warp that took both this shortcut and the loop would wait for memory twice.
      if (segments.adds_plainly && __all_sync(__activemask(), count <= 1) && count == 1) {
        const auto term = reader.read_one(columns, next.begin);
        auto sums = Columns::unpack(old);
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          sums.values[i] = Reducer::add_one(sums.values[i], term.values[i]);
        columns.store(row_of(job.out), job.out, sums);
        continue;
      }
    }
    typename Reducer::State states[kVector] = {};
    if (skipped || count == 0) {
      reader.aim(next.begin);
    } else {
      reader.read(group.key, group.begin, group.end, columns, next.begin,
                  AddRow<Reducer, kVector>{reducer, states});
    }
    if (skipped) continue;

    const auto self = Columns::unpack(old);
    auto results = self;  // In place, the exact path still needs an unproved element's old value.
    unsigned failed = 0;
    if (count > 0 || job.positions != nullptr) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (!columns.has(i)) continue;
        Value result;
        if (reducer.finish(job, states[i], self.values[i], count, group.key, columns[i], result)) {
          results.values[i] = result;
        } else {
          failed |= 1U << i;
        }
      }
    }
    columns.store(row_of(job.out), job.out, results);
    if (failed != 0) unproved[threadIdx.x] |= uint64_t{failed} << bit;
  }
  // After the loop, where the call costs it no registers.
  if constexpr (Reducer::kIsFloatSum) {
    if (unproved[threadIdx.x] != 0)
      redo_in_thread<Value>(job, segments, thread(), unproved[threadIdx.x]);
  }
}

// Partial results for each column of a tile: one from each share of the block's threads, of which
// there are at most as many as warps.
template <typename Reducer, typename Columns>
struct BlockStates {
  using State = typename Reducer::State;
  static constexpr int kShares = geometry::kSegmentThreads / kWarp;
  State states[kShares][lesser(kWarp * Columns::kVector, geometry::kMaxTileColumns)];

  // Thread c gets the state of column c.
  __device__ __forceinline__ State merge(const Reducer& reducer, int shares, int columns) const {
    __syncthreads();
    State merged{};
    if (threadIdx.x < columns) {
#pragma unroll 2
      for (int share = 0; share < shares; ++share)
        reducer.merge(merged, states[share][threadIdx.x]);
    }
    return merged;
  }
};

// Reduces the tile's rows of one chunk. Thread c gets the state of the tile's column c.
template <typename Reducer, typename Columns, typename Job>
__device__ __forceinline__ typename Reducer::State reduce_chunk(
    const Job& job, const Segments& segments, const Reducer& reducer, const LongTile& tile,
    BlockStates<Reducer, Columns>& block) {
  using State = typename Reducer::State;
  constexpr int kVector = Columns::kVector;

  const int lanes = segments.tile_lanes;
  const Columns columns(threadIdx.x % lanes, lanes, tile.first_column,
                        tile.first_column + tile.columns);
  State states[kVector] = {};
  if (columns[0] < tile.first_column + tile.columns) {
    for_each_row(job, segments, tile.group.key, tile.begin + threadIdx.x / lanes,
                 geometry::kSegmentThreads / lanes, tile.end, columns,
                 AddRow<Reducer, kVector>{reducer, states});
  }
  for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
    for (State& state : states) reducer.merge(state, shuffle_xor(state, distance));
  }
  if (threadIdx.x % kWarp < lanes) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      block.states[threadIdx.x / kWarp][columns[i] - tile.first_column] = states[i];
  }
  return block.merge(reducer, block.kShares, tile.columns);
}

// The same for the partial results of all the tile's chunks.
template <typename Reducer, typename Columns>
__device__ __forceinline__ typename Reducer::State merge_chunks(
    const Reducer& reducer, const LongTile& tile, const typename Reducer::State* partials,
    int stride, BlockStates<Reducer, Columns>& block) {
  const int shares = lesser(geometry::kSegmentThreads / tile.columns, block.kShares);
  const int share = threadIdx.x / tile.columns;
  const int column = threadIdx.x % tile.columns;
  if (share < shares) {
    typename Reducer::State state{};
#pragma unroll 4
    for (int chunk = share; chunk < tile.chunks; chunk += shares) {
      reducer.merge(state, partials[chunk * stride + column]);
    }
    block.states[share][column] = state;
  }
  return block.merge(reducer, shares, tile.columns);
}

template <typename Reducer, typename Columns, typename Job>
__device__ __forceinline__ void reduce_long_groups(const Job& job, const Segments& segments,
                                                   const Reducer& reducer) {
  using Value = typename Reducer::Value;
  using State = typename Reducer::State;
  static_assert(sizeof(State) <= geometry::partial_bytes(std::is_same_v<Value, double>));
  __shared__ LongTile tile;
  __shared__ BlockStates<Reducer, Columns> block;
  for (bool is_first = true; take_long_tile(job, segments, is_first, tile); is_first = false) {
    State state = reduce_chunk(job, segments, reducer, tile, block);
    const bool has_column = threadIdx.x < tile.columns;
    if (tile.chunks > 1) {
      const int stride = segments.tile_lanes * Columns::kVector;
      State* partials = static_cast<State*>(segments.partials) + tile.first_partial * stride;
      if (has_column) partials[tile.chunk * stride + threadIdx.x] = state;
      if (!is_last_to_arrive(segments.arrivals + tile.first_partial, tile.chunks)) continue;
      state = merge_chunks(reducer, tile, partials, stride, block);
    }

    bool proved = true;
    if (has_column) {
      const Group& group = tile.group;
      const int64_t column = tile.first_column + threadIdx.x;
      Value result;
      proved = reducer.finish(job, state, job.template old_value<Value>(group.key, column),
                              group.end - group.begin, group.key, column, result);
      if (proved) *job.out.template at<Value>(group.key, column) = result;
    }
    if constexpr (Reducer::kIsFloatSum) {
      if (__syncthreads_or(!proved)) redo_tile<Value>(job, segments, tile, !proved);
    }
  }
}

template <typename Reducer, typename Columns, typename Job>
inline constexpr int kResidentBlocks = geometry::segment_blocks_per_multiprocessor(
                                           sizeof(typename Reducer::State) * Columns::kVector) -
                                       JobTraits<Job, typename Reducer::Value>::kFewerBlocks;

template <typename Reducer, typename Columns, typename Job>
__global__ void __launch_bounds__(geometry::kSegmentThreads, kResidentBlocks<Reducer, Columns, Job>)
    segment_kernel(const __grid_constant__ Job job, const __grid_constant__ Segments segments,
                   const Reducer reducer) {
  wait_for_previous_kernel();
  if (segments.header->fault != 0 || job.failed_earlier())
    return abandon(job, blockIdx.x, gridDim.x);
  if (blockIdx.x < segments.long_blocks && segments.header->tasks > 0) {
    reduce_long_groups<Reducer, Columns>(job, segments, reducer);
  }
  if (blockIdx.x - segments.first_short_block >= 0 &&
      blockIdx.x - segments.first_short_block < segments.short_blocks) {
    reduce_short_groups<Reducer, Columns>(job, segments, reducer);
  }
}

template <typename Reducer, typename Job>
void launch_segments(const Job& job, const Segments& segments, const Reducer& reducer,
                     const Context& context) {
  using Value = typename Reducer::Value;
  if constexpr (!Reducer::kNeedsUpdates && kHasStoredTerms<Job>) {
    if (segments.runs.sorted_keys != nullptr) {
      const Grid grid{dim3(ceil_div(job.index.updates(), kRunThreads * kRunBatch)), kRunThreads};
      launch<reduce_short_runs<Reducer>>(context, grid, job, segments, reducer);
    }
  }
  const auto run_with = [&]<typename Columns>(std::type_identity<Columns>) {
    constexpr auto kKernel = segment_kernel<Reducer, Columns, Job>;
    if (segments.starts_early)
      return launch_early<kKernel>(context, segments.grid(), job, segments, reducer);
    launch<kKernel>(context, segments.grid(), job, segments, reducer);
  };
  if (!segments.fits_32_bits) return run_with(std::type_identity<OneColumn<Value>>{});
  if (segments.vector == 1) return run_with(std::type_identity<OneColumn<Value, uint32_t>>{});
  if constexpr (Reducer::kIsFloatSum && kHasStoredTerms<Job>) {
    if (segments.spaced) return run_with(std::type_identity<SpacedColumns<Value>>{});
  }
  run_with(
      std::type_identity<AdjacentColumns<Value, geometry::full_vector(sizeof(Value)), uint32_t>>{});
}

}  // namespace torchops::cuda
