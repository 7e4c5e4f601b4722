// What every reduction kernel receives, and the launchers that the strategy files define.
#pragma once

#include "core/problem/reduce_term.h"
#include "cuda/common/launch.cuh"
#include "cuda/reduce/plan.h"

namespace torchops::cuda {

inline constexpr int kMaxCountingStreams = 64;
inline constexpr int kPartialsPerLane = 4;

// Elements that are loaded or stored at once.
template <typename T, int kCount>
struct alignas(lesser<size_t>(kCount * sizeof(T), kPackBytes)) Adjacent {
  T at[kCount];
};

struct ReduceJob {
  ReduceProblem problem;
  ReduceGrid grid;
  TermCast cast;
  int out_bytes;
  double count_reciprocal;   // for Mean
  bool takes_words = false;  // `problem` is in_words(), and `cast` has the true types

  // With splits only.
  void* partials = nullptr;  // a State for each split and output
  void* pending = nullptr;   // an exact sum for each output, if a later launch redoes the unproved
  int stream_slot = -1;      // of the arrival counters, if a tile's last block merges
  ThreadCount merge_width{};
  int merge_lanes = 1;

  dim3 blocks() const {
    return {static_cast<unsigned>(grid.tiles), static_cast<unsigned>(grid.term_splits),
            static_cast<unsigned>(grid.run_splits)};
  }

  __device__ int64_t first_output() const { return int64_t{blockIdx.x} * grid.outputs_per_block; }

  __device__ int64_t end_output() const {
    return lesser(first_output() + grid.outputs_per_block, problem.outputs);
  }

  // Of this block's part of a run.
  __device__ int64_t first_position() const { return int64_t{grid.terms_per_split} * blockIdx.y; }

  __device__ int64_t divisor() const {
    return problem.reduction == Reduction::Mean ? problem.terms : 1;
  }
};

// A float sum that its interval did not prove is stored as all ones until it is redone. That is a
// NaN, but not the computed one.
inline constexpr uint64_t kUnprovedBits = ~uint64_t{0};

void reduce_short_rows(const ReduceJob& job, const Context& context);
void reduce_rows(const ReduceJob& job, const Context& context);
void reduce_short_columns(const ReduceJob& job, const Context& context);
void reduce_layers(const ReduceJob& job, const Context& context);
void reduce_columns(const ReduceJob& job, const Context& context);
void reduce_strided(const ReduceJob& job, const Context& context);
void merge_splits(const ReduceJob& job, const Context& context);
void redo_splits(const ReduceJob& job, const Context& context);
// Each makes all the launches of its reductions, for terms of type T.
template <typename T>
void reduce_spread(const ReduceJob& job, ReduceKernel kernel, const Context& context);
void reduce_logsumexp(const ReduceJob& job, ReduceKernel kernel, const Context& context);
void reduce_product(const ReduceProblem& problem, const ReducePlan& plan, void* scratch,
                    const Context& context);

}  // namespace torchops::cuda
