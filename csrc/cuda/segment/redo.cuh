// Redoes the sums that a segment reduction's intervals did not prove. A thread redoes its own short
// group, and a block a tile of a long one. A group of many chunks is left to a further launch, in
// which every chunk adds to exact totals that lie where the group's partials were.
//
// T is the type of the terms, and Result that of the output.
#pragma once

#include "core/numeric/wider_terms.h"
#include "cuda/common/staged_launch.cuh"
#include "cuda/scatter/cells.cuh"
#include "cuda/segment/rows.cuh"

namespace torchops::cuda {

// Lanes that index their own ExactSum at different limbs each touch another line of local memory.
// A cell in shared memory has no such cost, but there is no room for those of float64.
template <typename T>
inline constexpr bool kHasThreadCells = sizeof(T) < 8;

// The thread's cell, holding the sum of the places first, first + step, ... before `end`.
template <typename T, typename Job>
__device__ __noinline__ const int32_t* fill_cell(const Job& job, const Segments& segments,
                                                 int64_t key, int64_t first, int step, int64_t end,
                                                 int64_t column) {
  constexpr int kPlane = geometry::kSegmentThreads;
  __shared__ int32_t cells[FloatSumCell<T>::kWords * kPlane];
  int32_t* cell = cells + threadIdx.x;
#pragma unroll
  for (int word = 0; word < FloatSumCell<T>::kWords; ++word) cell[word * kPlane] = 0;
  uint32_t used = 0;
  const auto deposit = [&](const Elements<T, 1>& term, int64_t) {
    FloatSumCell<T>{}.deposit(cell, kPlane, term.values[0], used);
  };
  if (segments.fits_32_bits) {
    for_each_row(job, segments, key, first, step, end, OneColumn<T, uint32_t>(column), deposit);
  } else {
    for_each_row(job, segments, key, first, step, end, OneColumn<T>(column), deposit);
  }
  return cell;
}

// `sum` starts as zero.
template <typename T, typename Job>
__device__ __noinline__ void add_exactly(ExactSum<T>& sum, const Job& job, const Segments& segments,
                                         int64_t key, int64_t first, int step, int64_t end,
                                         int64_t column) {
  if constexpr (kHasThreadCells<T>) {
    FloatSumCell<T>::add_to(sum, fill_cell<T>(job, segments, key, first, step, end, column),
                            geometry::kSegmentThreads);
  } else {
    for_each_row(job, segments, key, first, step, end, OneColumn<T>(column),
                 [&](const Elements<T, 1>& term, int64_t) { sum.add(term.values[0]); });
  }
}

template <typename Result, typename T>
__device__ __noinline__ void write_exact(ExactSum<T>& sum, const ScatterJob& job,
                                         const Group& group, int64_t column) {
  *job.out.at<Result>(group.key, column) =
      slot_result(sum, job.old_value<Result>(group.key, column), group.end - group.begin, job.rule);
}

// Bit round × segments.vector + i of `unproved` stands for column i of the vector that the thread
// reduced in that round.
template <typename Result, typename Job>
__device__ __noinline__ void redo_in_thread(const Job& job, const Segments& segments,
                                            int64_t thread, uint64_t unproved) {
  using T = TermOf<Job, Result>;
  for (; unproved != 0; unproved &= unproved - 1) {
    const int bit = __ffsll(unproved) - 1;
    const int64_t item = thread + bit / segments.vector * segments.short_threads();
    const int64_t number = segments.by_vectors.divide(item);
    const int64_t lane = item - number * segments.vectors;
    const int element = bit % segments.vector;
    const int64_t column =
        segments.spaced ? lane + element * segments.vectors : lane * segments.vector + element;
    const Group group = segments.list[number];
    if constexpr (kHasThreadCells<T> && std::is_same_v<T, Result>) {
      const T self = job.template old_value<T>(group.key, column);
      const int32_t* cell =
          fill_cell<T>(job, segments, group.key, group.begin, 1, group.end, column);
      *job.out.template at<T>(group.key, column) = FloatSumCell<T>{}.result(
          cell, geometry::kSegmentThreads, self, group.end - group.begin, job.rule, ~0U);
    } else {
      ExactSum<T> sum{};
      add_exactly(sum, job, segments, group.key, group.begin, 1, group.end, column);
      write_exact<Result>(sum, job, group, column);
    }
  }
}

// Leaves the sum of the rows [begin, end) in every lane.
template <typename T, typename Job>
__device__ __noinline__ void add_exactly_in_warp(ExactSum<T>& sum, const Job& job,
                                                 const Segments& segments, int64_t key,
                                                 int64_t begin, int64_t end, int64_t column) {
  add_exactly(sum, job, segments, key, begin + threadIdx.x % kWarp, kWarp, end, column);
  sum.carry();
#pragma unroll 1
  for (int distance = 1; distance < kWarp; distance *= 2) {
#pragma unroll 4
    for (int64_t& limb : sum.limbs) limb += __shfl_xor_sync(kAllLanes, limb, distance);
    sum.specials |= __shfl_xor_sync(kAllLanes, sum.specials, distance);
  }
}

// For the whole block. Calls finish(c, sum) in one thread for each column c of the tile that is
// wanted(c), with the sum of the rows [begin, end).
template <typename T, typename Job, typename Wanted, typename Finish>
__device__ __forceinline__ void add_columns_exactly(const Job& job, const Segments& segments,
                                                    const LongTile& tile, int64_t begin,
                                                    int64_t end, Wanted wanted, Finish finish) {
  constexpr int kThreads = geometry::kSegmentThreads;
  // With more columns than warps, threads side by side waste less of each sector than a warp that
  // goes down one column.
  const int count = __syncthreads_count(threadIdx.x < tile.columns && wanted(threadIdx.x));
  if (!kHasThreadCells<T> || count <= kThreads / kWarp) {
    for (int c = threadIdx.x / kWarp; c < tile.columns; c += kThreads / kWarp) {
      if (!wanted(c)) continue;
      ExactSum<T> sum{};
      add_exactly_in_warp(sum, job, segments, tile.group.key, begin, end, tile.first_column + c);
      if (threadIdx.x % kWarp == 0) finish(c, sum);
    }
  } else if constexpr (kHasThreadCells<T>) {
    const int lanes = 1 << bit_width(tile.columns - 1);
    const int c = threadIdx.x % lanes;
    const int32_t* cell =
        c < tile.columns && wanted(c)
            ? fill_cell<T>(job, segments, tile.group.key, begin + threadIdx.x / lanes,
                           kThreads / lanes, end, tile.first_column + c)
            : nullptr;
    __syncthreads();
    if (cell == nullptr || threadIdx.x >= lanes) return;
    ExactSum<T> sum{};
    for (int thread = 0; thread < kThreads; thread += lanes) {
      FloatSumCell<T>::add_to(sum, cell + thread, kThreads);
    }
    finish(c, sum);
  }
}

template <typename T>
struct PendingSum {
  ExactSum<T> sum;
  bool unproved;
};

template <typename T>
__device__ __forceinline__ PendingSum<T>* pending_sums(const Segments& segments,
                                                       const LongTile& tile) {
  auto* partials = static_cast<FastSum<T>*>(segments.partials);
  return reinterpret_cast<PendingSum<T>*>(partials + tile.first_partial * segments.tile_lanes *
                                                         segments.vector);
}

// For the whole block; thread c says whether the tile's column c is unproved.
template <typename Result, typename Job>
__device__ __noinline__ void redo_tile(const Job& job, const Segments& segments,
                                       const LongTile& tile, bool unproved) {
  using T = TermOf<Job, Result>;
  if (segments.redoes && tile.chunks * sizeof(FastSum<T>) >= sizeof(PendingSum<T>)) {
    if (threadIdx.x < tile.columns) pending_sums<T>(segments, tile)[threadIdx.x] = {{}, unproved};
    if (threadIdx.x == 0) {
      segments.arrivals[tile.first_partial] = -tile.chunks;
      atomicOr(&segments.header->redo, 1);
    }
    return;
  }
  __shared__ bool is_unproved[geometry::kMaxTileColumns];
  if (threadIdx.x < tile.columns) is_unproved[threadIdx.x] = unproved;
  __syncthreads();
  add_columns_exactly<T>(
      job, segments, tile, tile.group.begin, tile.group.end, [&](int c) { return is_unproved[c]; },
      [&](int c, ExactSum<T>& sum) {
        write_exact<Result>(sum, job, tile.group, tile.first_column + c);
      });
}

// The arrivals of a tile that was left to this kernel count up from -chunks to 0.
template <typename Result, typename Job>
__global__ __launch_bounds__(geometry::kSegmentThreads) void redo_chunks(
    const __grid_constant__ Job job, const __grid_constant__ Segments segments) {
  using T = TermOf<Job, Result>;
  wait_for_previous_kernel();
  if (segments.header->redo == 0) return;
  __shared__ LongTile tile;
  const int64_t tiles = static_cast<int64_t>(segments.header->tasks) * segments.tiles;
  for (int64_t number = blockIdx.x; number < tiles; number += gridDim.x) {
    __syncthreads();
    if (threadIdx.x == 0) describe_long_tile(job, segments, number, tile);
    __syncthreads();
    if (tile.chunks == 1 || segments.arrivals[tile.first_partial] >= 0) continue;

    PendingSum<T>* pending = pending_sums<T>(segments, tile);
    const auto add_to_total = [&](int c, const ExactSum<T>& sum) {
      ExactSum<T>& total = pending[c].sum;
      for (int limb = 0; limb < ExactSum<T>::kLimbs; ++limb) {
        if (sum.limbs[limb] == 0) continue;
        atomicAdd(reinterpret_cast<unsigned long long*>(total.limbs + limb), sum.limbs[limb]);
      }
      if (sum.specials != 0) atomicOr(&total.specials, sum.specials);
    };
    add_columns_exactly<T>(
        job, segments, tile, tile.begin, tile.end, [&](int c) { return pending[c].unproved; },
        add_to_total);
    if (!is_last_to_arrive(segments.arrivals + tile.first_partial, 0)) continue;
    if (threadIdx.x < tile.columns && pending[threadIdx.x].unproved) {
      // Bypasses L1, which may hold these lines from before other blocks added to them.
      ExactSum<T>& total = pending[threadIdx.x].sum;
      ExactSum<T> sum{};
      for (int limb = 0; limb < ExactSum<T>::kLimbs; ++limb)
        sum.limbs[limb] = __ldcg(total.limbs + limb);
      sum.specials = __ldcg(&total.specials);
      write_exact<Result>(sum, job, tile.group, tile.first_column + threadIdx.x);
    }
  }
}

}  // namespace torchops::cuda
