// Each block of the first launches reduces one chunk of one array. The arrays travel in the
// kernel's parameters, kArraysPerLaunch at a time, so that a graph can capture the call. One more
// launch merges each array's chunks, and a last one redoes the unproved across the whole device;
// its blocks leave at once when there are none.
#include "cuda/common/reducer_statistics.cuh"
#include "cuda/reduce/norms.h"
#include "cuda/reduce/rows.cuh"
#include "cuda/reduce/splits.cuh"

namespace torchops::cuda {
namespace {

// Kernel parameters hold 4 KB.
constexpr int kArraysPerLaunch = 136;
// 128 KB of float32. No measurement is recorded for it.
constexpr int kChunkTerms = 1 << 15;

struct ArrayBatch {
  NormArray arrays[kArraysPerLaunch];
  int first_chunks[kArraysPerLaunch];
  int count;
  int64_t arrays_before, chunks_before;
};

struct ArrayEntry {
  NormArray array;
  int64_t first_chunk;
};

// An empty array has a chunk too, whose block lists it.
__host__ __device__ int64_t chunks_of(const NormArray& array) {
  return greater<int64_t>(ceil_div(array.terms, kChunkTerms), 1);
}

// Scratch holds an entry and an exact accumulator for each array, then a state for each chunk.
// They are sized as moments, which no sum exceeds.
struct NormsLayout {
  int64_t pending_offset, partials_offset, bytes, most_chunks = 0;

  explicit NormsLayout(const NormsProblem& problem) {
    const bool is_double = problem.out_type == DType::Float64;
    const int64_t exact_bytes =
        is_double ? sizeof(ExactMoments<double>) : sizeof(ExactMoments<float>);
    pending_offset = std::ssize(problem.arrays) * sizeof(ArrayEntry);
    partials_offset =
        round_up(pending_offset + std::ssize(problem.arrays) * exact_bytes, kPackBytes);
    bytes = partials_offset;
    for (const NormArray& array : problem.arrays) {
      bytes += chunks_of(array) * sizeof(Moments<double>);
      most_chunks = greater(most_chunks, chunks_of(array));
    }
  }
};

// By a whole block, for its first thread.
template <typename Reducer, typename State>
__device__ void merge_whole_block(const Reducer& reducer, State& state) {
  __shared__ State of_warp[kReduceThreads / kWarp];
  merge_in_warp(reducer, state, kWarp);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = state;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int warp = 1; warp < kReduceThreads / kWarp; ++warp) reducer.merge(state, of_warp[warp]);
}

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads, kBriefBlocksPerMultiprocessor) void chunks_kernel(
    const __grid_constant__ ArrayBatch batch, const __grid_constant__ Reducer reducer,
    ArrayEntry* entries, typename Reducer::State* partials) {
  const int block = static_cast<int>(blockIdx.x);
  int which = 0;
  for (int end = batch.count; end - which > 1;) {
    const int middle = (which + end) / 2;
    (batch.first_chunks[middle] <= block ? which : end) = middle;
  }
  const NormArray& array = batch.arrays[which];
  const int64_t first = int64_t{block - batch.first_chunks[which]} * kChunkTerms;
  if (first == 0 && threadIdx.x == 0) {
    entries[batch.arrays_before + which] = {array, batch.chunks_before + block};
  }
  typename Reducer::State state{};
  add_run(reducer, state, static_cast<const typename Reducer::Element*>(array.in) + first,
          static_cast<int>(lesser<int64_t>(array.terms - first, kChunkTerms)),
          static_cast<int>(threadIdx.x), kReduceThreads);
  merge_whole_block(reducer, state);
  if (threadIdx.x == 0) partials[batch.chunks_before + block] = state;
}

template <typename Reducer>
__global__ __launch_bounds__(kReduceThreads) void totals_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer,
    const ArrayEntry* entries) {
  using State = typename Reducer::State;
  const ArrayEntry entry = entries[blockIdx.x];
  const State* partials = static_cast<const State*>(job.partials) + entry.first_chunk;
  State state{};
  for (int64_t chunk = threadIdx.x; chunk < chunks_of(entry.array); chunk += kReduceThreads) {
    reducer.merge(state, partials[chunk]);
  }
  merge_whole_block(reducer, state);
  if (threadIdx.x != 0) return;
  const Outcome outcome = reducer.finish(job, state, 0);
  store_bits(entry.array.out, 0, job.out_bytes, outcome.bits);
  if (outcome.proved) return;
  reducer.visit_output(
      [&]<typename T>(T) { static_cast<ExactOf<Reducer, T>*>(job.pending)[blockIdx.x] = {}; });
}

// By a whole block. The array's norm is stored only after all the blocks that share its terms have
// joined, and so have seen it unproved.
template <typename Sum>
__device__ __noinline__ void redo_array(ReduceJob job, const NormArray& array, Sum& pending) {
  __shared__ RedoMemory<Sum> shared;
  const int64_t terms_per_block = round_up(ceil_div(array.terms, gridDim.x), kRedoMinTermsPerBlock);
  const int64_t first = blockIdx.x * terms_per_block;
  if (first >= array.terms) return;
  job.problem.in = array.in;
  job.problem.out = array.out;
  job.problem.terms = job.problem.reduced.axes[0].size = array.terms;
  const auto blocks = static_cast<unsigned>(ceil_div(array.terms, terms_per_block));
  ExactRedo<Sum> redo(job, &shared);
  redo.sum_unproved(0, 1, first, lesser(first + terms_per_block, array.terms),
                    [&](int64_t, Sum& sum) {
                      if (join_pending(pending, sum, blocks)) redo.store(0, sum);
                    });
}

template <typename Sum>
__global__ __launch_bounds__(kReduceThreads) void redo_arrays_kernel(
    const __grid_constant__ ReduceJob job, const ArrayEntry* entries, int64_t arrays) {
  using Bits = BitsOf<TermOf<Sum>>;
  const auto is_unproved = [&](int64_t i) {
    return *static_cast<const volatile Bits*>(entries[i].array.out) ==
           static_cast<Bits>(kUnprovedBits);
  };
  __shared__ bool unproved[kReduceThreads];
  for (int64_t first = 0; first < arrays; first += kReduceThreads) {
    const bool mine = first + threadIdx.x < arrays && is_unproved(first + threadIdx.x);
    if (!__syncthreads_or(mine)) continue;
    unproved[threadIdx.x] = mine;
    __syncthreads();
    for (int i = 0; i < kReduceThreads; ++i) {
      if (!unproved[i]) continue;
      redo_array(job, entries[first + i].array, static_cast<Sum*>(job.pending)[first + i]);
    }
  }
}

template <typename Reducer>
void launch_chunks(const NormsProblem& problem, const ReduceJob& job, const Reducer& reducer,
                   ArrayEntry* entries, const Context& context) {
  ArrayBatch batch{};
  const int64_t arrays = std::ssize(problem.arrays);
  for (; batch.arrays_before < arrays; batch.arrays_before += batch.count) {
    batch.count = static_cast<int>(lesser<int64_t>(arrays - batch.arrays_before, kArraysPerLaunch));
    int64_t chunks = 0;
    for (int i = 0; i < batch.count; ++i) {
      batch.arrays[i] = problem.arrays[batch.arrays_before + i];
      batch.first_chunks[i] = static_cast<int>(chunks);
      chunks += chunks_of(batch.arrays[i]);
    }
    launch<chunks_kernel<Reducer>>(context, {static_cast<unsigned>(chunks), kReduceThreads}, batch,
                                   reducer, entries,
                                   static_cast<typename Reducer::State*>(job.partials));
    batch.chunks_before += chunks;
  }
  launch<totals_kernel<Reducer>>(context, {static_cast<unsigned>(arrays), kReduceThreads}, job,
                                 reducer, entries);
}

}  // namespace

int64_t norms_scratch_bytes(const NormsProblem& problem) { return NormsLayout(problem).bytes; }

void reduce_norms(const NormsProblem& problem, void* scratch, const Context& context) {
  const NormsLayout layout(problem);
  // Of one output. The redo fills in each array.
  const ReduceProblem single{.reduction = problem.reduction,
                             .in_type = problem.in_type,
                             .out_type = problem.out_type,
                             .kept = {1, {{1, 0, 0}}},
                             .reduced = {1, {{1, 1, 0}}}};
  ReduceJob job{single, {}, TermCast::of(single), size_of(problem.out_type), 1};
  job.pending = static_cast<char*>(scratch) + layout.pending_offset;
  job.partials = static_cast<char*>(scratch) + layout.partials_offset;
  auto* entries = static_cast<ArrayEntry*>(scratch);
  const bool squares = problem.reduction == Reduction::Norm;

  visit_float(problem.in_type, [&]<typename T>(T) {
    // A thread's terms and chunks, with room for a pack, an end and the two merges of a block.
    const int64_t chain = (kChunkTerms + layout.most_chunks) / kReduceThreads + 64;
    if (squares) return launch_chunks(problem, job, Spread<T>(single, chain), entries, context);
    launch_chunks(problem, job, FloatSum<T, typename Spread<T>::Wide>(job), entries, context);
  });
  const Grid grid{2U * context.limits.multiprocessors, kReduceThreads};
  const int64_t arrays = std::ssize(problem.arrays);
  visit_float(problem.out_type, [&]<typename T>(T) {
    if (squares)
      return launch<redo_arrays_kernel<ExactMoments<T>>>(context, grid, job, entries, arrays);
    launch<redo_arrays_kernel<ExactSum<T>>>(context, grid, job, entries, arrays);
  });
}

}  // namespace torchops::cuda
