// A team of lanes, from one thread to a block, reads each output's contiguous runs in 16-byte
// packs. The few elements before and after a run's aligned packs are read one by one.
//
// Chosen when: the innermost reduced axis has stride 1 and at least kRowsMinBytes, or
// kMisalignedRowsMinBytes if it is not aligned. Few long rows are split across blocks.
#pragma once

#include "cuda/reduce/merge.cuh"

namespace torchops::cuda {

template <typename Reducer, typename Element = typename Reducer::Element>
__device__ void add_run(const Reducer& reducer, typename Reducer::State& state, const Element* run,
                        int count, int lane, int lanes) {
  constexpr int kElements = Reducer::kPackElements;
  const auto gap = static_cast<unsigned>(-reinterpret_cast<uintptr_t>(run)) % kPackBytes;
  const int head = lesser(static_cast<int>(gap / sizeof(Element)), count);
  const int tail = (count - head) & (kElements - 1);
  const int packed_end = count - tail;

  // One loop for whole and partial batches, or the lanes of a short row would diverge.
  const int step = lanes * kElements;
#pragma unroll 1
  for (int start = head + lane * kElements; start < packed_end; start += kRowsBatch * step) {
    Pack packs[kRowsBatch]{};  // Left undefined, they would hold registers outside the loop too.
    for (int i = 0; i < kRowsBatch; ++i) {
      const int position = start + i * step;
      if (position < packed_end) packs[i] = __ldg(reinterpret_cast<const Pack*>(run + position));
    }
    for (int i = 0; i < kRowsBatch; ++i) {
      const int position = start + i * step;
      if (position < packed_end) reducer.add_pack(state, packs[i], position);
    }
    keep_tight(state);
  }

#pragma unroll 1
  for (int i = lane; i < head + tail; i += lanes) {
    const int edge = i < head ? i : packed_end + (i - head);
    if constexpr (Reducer::kShifts) {
      reducer.add(state, run[edge], edge);
    } else {  // The positions of one state must ascend.
      typename Reducer::State single{};
      reducer.add(single, run[edge], edge);
      reducer.merge(state, single);
    }
  }
}

template <typename Reducer>
__device__ void add_runs(const ReduceJob& job, const Reducer& reducer, const Share<1>& share,
                         typename Reducer::State& state) {
  const auto* in = static_cast<const typename Reducer::Element*>(job.problem.in);
  share.for_each_run(job, [&](int64_t offset, int count) {
    add_run(reducer, state, in + offset, count, share.term_lane, job.grid.term_lanes.count);
  });
}

// By a whole block. Every lane gets the key of its row's largest term, and a short row then waits
// in the cache for its second reading.
template <typename Maximum, typename Key = typename Maximum::State>
__device__ Key largest_of_row(const ReduceJob& job, const Maximum& maximum, const Share<1>& share) {
  __shared__ Key of_warp[kReduceThreads / kWarp];
  Key key{};
  add_runs(job, maximum, share, key);
  const int lanes = job.grid.lanes();
  merge_in_warp(maximum, key, lesser(lanes, kWarp));
  if (lanes > kWarp) {
    const unsigned warp = threadIdx.x / kWarp;
    if (threadIdx.x % kWarp == 0) of_warp[warp] = key;
    __syncthreads();
#pragma unroll 1
    for (int other = 1; other < lanes / kWarp; ++other) maximum.merge(key, of_warp[warp ^ other]);
  }
  return key;
}

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads, kBriefBlocksPerMultiprocessor) void rows_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer) {
  using State = typename Reducer::State;
  __shared__ BlockMemory<Reducer, kMergeBytes<Reducer>> shared;
  const auto* in = static_cast<const typename Reducer::Element*>(job.problem.in);
  State state{};
  const Share<1> start(job);
  if (Reducer::kShiftsByMaximum && job.partials == nullptr) {
    if constexpr (Reducer::kShiftsByMaximum) {
      state.set_shift(reducer.shift_of(largest_of_row(job, reducer.maximum, start)));
    }
  } else if (start.active) {
    set_shift(job, reducer, state, start.output);
  }
  add_runs(job, reducer, start, state);

  const Share<1> share(job);
  const int lanes = job.grid.lanes();
  const bool leads = share.lane(job.grid) == 0;
  merge_in_warp(reducer, state, lesser(lanes, kWarp));
  if (lanes > kWarp) {
    State* of_my_warp = shared.template as<State>() + threadIdx.x / kWarp;
    if (threadIdx.x % kWarp == 0) *of_my_warp = state;
    __syncthreads();
#pragma unroll 1
    for (int warp = 1; leads && warp < lanes / kWarp; ++warp)
      reducer.merge(state, of_my_warp[warp]);
  }

  bool proved = true;
  if (leads) {
    const Offsets offsets = job.problem.kept.locate(share.output);
    reducer.settle(state, in + offsets.in + job.first_position());
    if (job.partials != nullptr) {
      store_partial<Reducer>(job, share.output, state);
    } else {
      proved = store_result(job, reducer, offsets, state);
    }
  }
  if (job.partials != nullptr) proved = merge_if_last(job, reducer, &shared);
  redo_if_unproved(job, reducer, proved, &shared);
}

}  // namespace torchops::cuda
