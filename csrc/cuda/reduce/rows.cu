// A team of lanes, from one thread to a block, reads each output's contiguous runs in 16-byte
// packs. The few elements before and after a run's aligned packs are read one by one.
//
// Chosen when: the innermost reduced axis has stride 1 and at least kRowsMinBytes, or
// kMisalignedRowsMinBytes if it is not aligned. Few long rows are split across blocks.
#include "cuda/reduce/merge.cuh"

namespace torchops::cuda {
namespace {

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
    Pack packs[kRowsBatch];
    for (int i = 0; i < kRowsBatch; ++i) {
      const int position = start + i * step;
      if (position < packed_end) packs[i] = __ldg(reinterpret_cast<const Pack*>(run + position));
    }
    for (int i = 0; i < kRowsBatch; ++i) {
      const int position = start + i * step;
      if (position < packed_end) reducer.add_pack(state, packs[i], position);
    }
  }

#pragma unroll 1
  for (int i = lane; i < head + tail; i += lanes) {
    const int edge = i < head ? i : packed_end + (i - head);
    typename Reducer::State single{};
    reducer.add(single, run[edge], edge);
    reducer.merge(state, single);
  }
}

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads, kBriefBlocksPerMultiprocessor) void rows_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer) {
  using State = typename Reducer::State;
  __shared__ BlockMemory<Reducer, kMergeBytes<Reducer>> shared;
  const auto* in = static_cast<const typename Reducer::Element*>(job.problem.in);
  State state{};
  const Share<1> start(job);
  start.for_each_run(job, [&](int64_t offset, int count) {
    add_run(reducer, state, in + offset, count, start.term_lane, job.grid.term_lanes.count);
  });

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

}  // namespace

void reduce_rows(const ReduceJob& job, const Context& context) {
  visit_plain_reducer(job, [&]<typename Reducer>(const Reducer& reducer) {
    launch<rows_kernel<Reducer>>(context, {job.blocks(), kReduceThreads}, job, reducer);
  });
}

}  // namespace torchops::cuda
