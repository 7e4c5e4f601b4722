// A block copies many whole rows to shared memory in 16-byte packs, whatever their length and
// alignment. Then one thread, or a few, reduce each row from there.
//
// Chosen when: the rows lie back to back and are too short for the rows strategy.
#pragma once

#include "cuda/reduce/block.cuh"

namespace torchops::cuda {

// The copy keeps the source's offset within a pack. Returns where it starts.
template <typename Element>
__device__ const Element* stage(const Element* source, int count, char* shared) {
  constexpr int kElements = kPackBytes / sizeof(Element);
  const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(source)) % kPackBytes;
  auto* staged = reinterpret_cast<Element*>(shared + skew);
  const int head = lesser(static_cast<int>(-skew % kPackBytes / sizeof(Element)), count);
  const int tail = (count - head) % kElements;
  const int pack_count = (count - head) / kElements;
  const int thread = static_cast<int>(threadIdx.x);

  Pack packs[kRowsBatch];
  for (int i = 0; i < kRowsBatch; ++i) {
    const int pack = thread + i * kReduceThreads;
    if (pack < pack_count) packs[i] = __ldg(reinterpret_cast<const Pack*>(source + head) + pack);
  }
  if (thread < head + tail) {
    const int edge = thread < head ? thread : count - tail + (thread - head);
    staged[edge] = source[edge];
  }
  for (int i = 0; i < kRowsBatch; ++i) {
    const int pack = thread + i * kReduceThreads;
    if (pack < pack_count) reinterpret_cast<Pack*>(staged + head)[pack] = packs[i];
  }
  __syncthreads();
  return staged;
}

template <typename Reducer, typename Element>
__device__ void add_staged(const Reducer& reducer, typename Reducer::State& state,
                           const Element* row, int lane, int length, int lanes) {
  // The loop is bound by its instructions, so a plain float sum does without the tests in add().
  if constexpr (requires { state.add_real(0.0F); }) {
    if (!reducer.cast.alters_terms()) {
#pragma unroll 1
      for (int i = lane; i < length; i += lanes) state.add_real(widened(row[i]));
      return;
    }
  }
#pragma unroll 1
  for (int i = lane; i < length; i += lanes) reducer.add(state, row[i], i);
}

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads, kBriefBlocksPerMultiprocessor) void short_rows_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer) {
  using Element = typename Reducer::Element;
  __shared__ BlockMemory<Reducer, kStagedBytes + kPackBytes> shared;
  const ReduceProblem& problem = job.problem;
  const int length = static_cast<int>(problem.terms);
  const int64_t first = job.first_output();
  const int rows =
      static_cast<int>(lesser<int64_t>(job.grid.outputs_per_block, problem.outputs - first));
  const Element* staged =
      stage(static_cast<const Element*>(problem.in) + first * length, rows * length, shared.bytes);

  const int lanes = job.grid.term_lanes.count;
  int team = static_cast<int>(threadIdx.x);
  const int lane = job.grid.term_lanes.take_from(team);
  bool proved = true;
#pragma unroll 1
  for (int start = 0; start < rows; start += job.grid.teams) {
    const int row = start + team;
    const auto add_row = [&]<typename Each>(const Each& each, typename Each::State& total) {
      if (row < rows) {
        const auto* terms = reinterpret_cast<const typename Each::Element*>(staged);
        add_staged(each, total, terms + row * length, lane, length, lanes);
      }
      merge_in_warp(each, total, lanes);
    };
    typename Reducer::State state{};
    if constexpr (Reducer::kShiftsByMaximum) {
      typename Reducer::Maximum::State key{};
      add_row(reducer.maximum, key);
      state.set_shift(reducer.shift_of(key));
    } else if (row < rows) {
      set_shift(job, reducer, state, first + row);
    }
    add_row(reducer, state);
    if (row < rows && lane == 0) {
      const Offsets offsets{(first + row) * length, (first + row) * problem.kept[0].out_stride};
      proved &= store_result(job, reducer, offsets, state);
    }
  }
  redo_if_unproved(job, reducer, proved, &shared);
}

}  // namespace torchops::cuda
