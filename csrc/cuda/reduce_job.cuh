// What every reduction kernel receives, and the launchers that the strategy files define.
#pragma once

#include "core/reduce_plan.h"
#include "core/reduce_term.h"
#include "cuda/launch.cuh"

namespace torchops::cuda {

struct ReduceJob {
  ReduceProblem problem;
  ReduceGrid grid;
  TermCast cast;
  int out_bytes;
  double count_reciprocal;  // for Mean
  void* partials;           // a State for each split and output; null without splits
  void* pending;            // an ExactSum for each output

  dim3 blocks() const {
    return {static_cast<unsigned>(grid.tiles), static_cast<unsigned>(grid.term_splits),
            static_cast<unsigned>(grid.run_splits)};
  }

  __device__ int64_t first_output() const { return int64_t{blockIdx.x} * grid.outputs_per_block; }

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
void reduce_columns(const ReduceJob& job, const Context& context);
void reduce_strided(const ReduceJob& job, const Context& context);
void finish_splits(const ReduceJob& job, const Context& context);
void reduce_product(const ReduceProblem& problem, const ReducePlan& plan, void* scratch,
                    const Context& context);

}  // namespace torchops::cuda
