// Picks a CUDA strategy for a reduction and sizes its launches and scratch.
#pragma once

#include "core/problem/plan.h"
#include "core/problem/reduce.h"

namespace torchops {

// What the planner and the kernels agree on.
inline constexpr int kReduceThreads = 256;
inline constexpr int kReduceBlocksPerMultiprocessor = 4;
inline constexpr int kPackBytes = 16;
inline constexpr int kRowsBatch = 4;  // packs that a thread loads before it uses the first
inline constexpr int kStagedBytes = kReduceThreads * kRowsBatch * kPackBytes;
inline constexpr int kWordBytes = 4;
inline constexpr int kShortColumnsPerThread = 4;
inline constexpr int kMaxLayers = 8;
inline constexpr int kMaxCountedTiles = 512;  // whose last blocks can merge
inline constexpr int kProductBatch = 8;
inline constexpr int kMaxProductPasses = 3;

// The columns that one thread takes. Each costs the registers of an accumulator.
constexpr int columns_per_thread(int element_bytes) { return element_bytes == 8 ? 2 : 4; }

// The loads of a batch: 64 bytes in flight per thread cover the latency of memory.
constexpr int loads_per_batch(int load_bytes) { return load_bytes < 8 ? 16 : 64 / load_bytes; }

// Whether terms go through TermCast, which only the strided kernel has.
constexpr bool needs_cast(const ReduceProblem& problem) {
  const DType in = problem.in_type;
  const DType out = problem.out_type;
  if (!is_sum(problem.reduction) || in == out) return false;
  if (!is_floating(in)) return is_floating(out);
  return in == DType::Float32 ? out != DType::Float64
                              : in == DType::Float64 || out != DType::Float32;
}

// A problem of narrow neighbouring columns, as one whose elements and outputs are whole words.
ReduceProblem in_words(ReduceProblem problem);

enum class ReduceKernel : uint8_t {
  ShortRows,
  Rows,
  ShortColumns,
  Layers,
  Columns,
  Strided,
  ProductTree
};

// Divides numbers up to kReduceThreads with one multiplication.
struct ThreadCount {
  int count = 1;
  int reciprocal = 1 << 16;

  static constexpr ThreadCount of(int64_t count) {
    return {static_cast<int>(count), static_cast<int>(ceil_div(1 << 16, count))};
  }

  // Returns thread % count and leaves thread / count.
  TORCHOPS_INLINE int take_from(int& thread) const {
    const int quotient = (thread * reciprocal) >> 16;
    const int remainder = thread - quotient * count;
    thread = quotient;
    return remainder;
  }
};

// How a launch shares out the work. A block is `teams` teams of width × term_lanes × run_lanes
// threads, numbered in that order. A team takes `width` neighbouring outputs, or packs of them;
// its term lanes stride along a run, and its run lanes across runs. The grid is
// tiles × term_splits × run_splits.
struct ReduceGrid {
  ThreadCount width, term_lanes, run_lanes;
  int teams = 1;
  int outputs_per_block = 1;
  bool reads_whole_lines = false;  // or nearly, so they are best fetched whole
  int term_splits = 1, run_splits = 1;
  int64_t tiles = 1;
  // Of a run, and of an output. What a block counts fits an int.
  int terms_per_split = 1, terms_in_last_split = 1;
  int runs_per_split = 1, runs_in_last_split = 1;

  TORCHOPS_INLINE int lanes() const { return term_lanes.count * run_lanes.count; }
  TORCHOPS_INLINE int splits() const { return term_splits * run_splits; }
};

// A team of lanes multiplies each chunk, a power of two, of an output's factors.
struct ProductPass {
  int lanes;
  int64_t chunk, chunks;
  int64_t scratch_offset;  // of the chunks' products, unless there is only one
};

struct ReducePlan {
  PlanSummary summary;
  ReduceKernel kernel = ReduceKernel::Strided;
  int run_axis = 0;  // the reduced axis to swap with the innermost
  bool takes_words = false;
  ReduceGrid grid;
  bool needs_proof = false;   // a floating-point sum, Var, Std or Norm
  bool reads_maxima = false;  // a LogSumExp that needs them in `out`, from an earlier Amax
  // What the last block of a split tile does in place of a further launch.
  bool last_block_merges = false, last_block_redoes = false;
  // With splits, scratch holds a partial result for each split and output. From this offset, where
  // results need a proof, it holds an exact accumulator for each output.
  int64_t pending_offset = 0;
  ProductPass passes[kMaxProductPasses]{};  // summary.launches of them
};

// Reads only its arguments, and no memory through their pointers, so every route can be tested
// without a GPU. `forced` names a strategy to use if it can run the problem. For tuning it may go
// on with ":lanes:splits:width", where 0 leaves the choice to the planner.
ReducePlan plan_reduce(const ReduceProblem& problem, DeviceLimits limits, std::string_view forced);

}  // namespace torchops
