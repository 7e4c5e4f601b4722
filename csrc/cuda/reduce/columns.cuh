// The kernel of the columns and strided strategies. Neighbouring threads take neighbouring
// outputs, kColumns each, and the lanes of a team share out the terms.
#pragma once

#include "cuda/reduce/merge.cuh"

namespace torchops::cuda {

inline constexpr int kTermsPerCarry = 16;

// Columns stay in whole registers until they are added: taking them apart would wait for the load.
template <typename Columns>
using WordOf = std::conditional_t<sizeof(Columns) == kPackBytes, Pack, BitsOf<Columns>>;

template <typename Reducer, typename Word>
__device__ Word load_word(const ReduceJob& job, const char* address) {
  if constexpr (Reducer::kCasts) {
    return load_bits(address, job.cast.bytes);
  } else {
    return __ldg(reinterpret_cast<const Word*>(address));
  }
}

// Has L2 fetch the word's whole line. Misaligned warps would each ask memory for a part of it.
__device__ inline uint32_t load_with_line(const char* address) {
  uint32_t word;
  asm volatile("ld.global.nc.L2::128B.b32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

// Adds the terms at `position`, `position + lanes`, ... below `end`. They lie `jump` bytes apart.
template <typename Reducer, int kColumns>
__device__ void add_columns(const ReduceJob& job, const Reducer& reducer,
                            typename Reducer::State (&states)[kColumns], const char* address,
                            int64_t jump, int position, int end, int lanes) {
  using Columns = Adjacent<typename Reducer::Element, kColumns>;
  constexpr int kBatch = loads_per_batch(sizeof(Columns));
  using Word = WordOf<Columns>;
  const auto add = [&](Word word, int i) {
    auto columns = bit_cast<Columns>(word);
    add_across(reducer, states, columns.at, position + i * lanes);
  };
  // Single elements cannot afford a test each. Packs can, and the tests keep the compiler from
  // moving their loads down among the additions.
  if constexpr (kColumns == 1) {
#pragma unroll 1
    for (; position + (kBatch - 1) * lanes < end; position += kBatch * lanes) {
      Word batch[kBatch];
      if (sizeof(Word) == kWordBytes && job.grid.reads_whole_lines) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i, address += jump) {
          batch[i] = static_cast<Word>(load_with_line(address));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kBatch; ++i, address += jump) {
          batch[i] = load_word<Reducer, Word>(job, address);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add(batch[i], i);
      keep_tight(states[0]);
    }
  }
  constexpr int kTestedBatch = kColumns == 1 ? kBatch / 2 : kBatch;
#pragma unroll 1
  for (int added = 0; position < end; position += kTestedBatch * lanes) {
    const int left = end - position;
    Word batch[kTestedBatch];
#pragma unroll
    for (int i = 0; i < kTestedBatch; ++i, address += jump) {
      if (i * lanes < left) batch[i] = load_word<Reducer, Word>(job, address);
    }
#pragma unroll
    for (int i = 0; i < kTestedBatch; ++i) {
      if (i * lanes < left) add(batch[i], i);
    }
    if ((added += kTestedBatch) % kTermsPerCarry != 0) continue;
#pragma unroll
    for (auto& state : states) keep_tight(state);
  }
}

// One wide store if the results are adjacent and aligned, since a thread's own narrow stores would
// each touch the sectors of the whole warp.
template <typename T, int kColumns>
__device__ void store_columns(void* out, int64_t offset, int64_t stride,
                              const uint64_t (&bits)[kColumns]) {
  using Columns = Adjacent<T, kColumns>;
  T* first = static_cast<T*>(out) + offset;
  Columns columns;
  for (int c = 0; c < kColumns; ++c) columns.at[c] = static_cast<T>(bits[c]);
  if (stride == 1 && reinterpret_cast<uintptr_t>(first) % alignof(Columns) == 0) {
    *reinterpret_cast<Columns*>(first) = columns;
  } else {
    for (int c = 0; c < kColumns; ++c) first[c * stride] = columns.at[c];
  }
}

// Returns whether all the results are proved.
template <typename Reducer, int kColumns>
__device__ bool store_results(const ReduceJob& job, const Reducer& reducer, Offsets offsets,
                              const typename Reducer::State (&states)[kColumns]) {
  if constexpr (kColumns == 1) {
    return store_result(job, reducer, offsets, states[0]);
  } else {
    uint64_t bits[kColumns];
    uint64_t positions[kColumns];
    bool proved = true;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const Outcome outcome = reducer.finish(job, states[c], offsets.in + c);
      bits[c] = outcome.bits;
      positions[c] = static_cast<uint64_t>(outcome.position);
      proved &= outcome.proved;
    }
    const int64_t stride = job.problem.kept[0].out_stride;
    void* out = job.problem.out;
    if (job.out_bytes == 4) store_columns<uint32_t>(out, offsets.out, stride, bits);
    if (job.out_bytes == 8) store_columns<uint64_t>(out, offsets.out, stride, bits);
    if (job.out_bytes == 2) store_columns<uint16_t>(out, offsets.out, stride, bits);
    if (job.out_bytes == 1) store_columns<uint8_t>(out, offsets.out, stride, bits);
    if constexpr (Reducer::kHasPosition) {
      store_columns<uint64_t>(job.problem.positions, offsets.out, stride, positions);
    }
    return proved;
  }
}

template <typename Reducer, int kColumns>
__global__ __launch_bounds__(kReduceThreads, kReduceBlocksPerMultiprocessor) void columns_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer) {
  using State = typename Reducer::State;
  __shared__ BlockMemory<Reducer, kColumns * kMergeBytes<Reducer>> shared;
  const ReduceGrid& grid = job.grid;
  State states[kColumns]{};
  const Share<kColumns> start(job);
  if (Reducer::kShifts && start.active) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) set_shift(job, reducer, states[c], start.output + c);
  }
  start.for_each_run(job, [&](int64_t offset, int count) {
    const int64_t bytes = Reducer::kCasts ? job.cast.bytes : sizeof(typename Reducer::Element);
    const int64_t stride = job.problem.reduced[0].stride;
    const int lanes = grid.term_lanes.count;
    const char* address =
        static_cast<const char*>(job.problem.in) + (offset + start.term_lane * stride) * bytes;
    add_columns(job, reducer, states, address, lanes * stride * bytes, start.term_lane, count,
                lanes);
  });

  const Share<kColumns> share(job);
  const int lane = share.lane(grid);
  merge_in_block(reducer, states, lane, grid.lanes(), grid.width.count,
                 shared.template as<State>());
  bool proved = true;
  if (lane == 0 && job.partials != nullptr) {
    for (int c = 0; c < kColumns; ++c) store_partial<Reducer>(job, share.output + c, states[c]);
  } else if (lane == 0) {
    proved = store_results(job, reducer, job.problem.kept.locate(share.output), states);
  }
  if (job.partials != nullptr) proved = merge_if_last(job, reducer, &shared);
  redo_if_unproved(job, reducer, proved, &shared);
}

}  // namespace torchops::cuda
