// The CPU entry point of reduce_axis and argreduce.
#pragma once

#include "core/problem/plan.h"
#include "core/problem/reduce.h"

namespace torchops::cpu {

// A task takes one split of the terms of one tile: `tile_width` outputs along one kept axis.
struct ReducePlan {
  PlanSummary summary;
  bool along_rows;          // whether vectors run along an output's terms, or across outputs
  int tile_axis, run_axis;  // the axes to swap with the innermost
  int64_t tile_width;
  int64_t splits;
  int threads;
};

// `forced` may name rows, split_rows, columns or split_columns. Each can run every problem but
// Prod, which has only product_tree.
ReducePlan plan_reduce(const ReduceProblem& problem, std::string_view forced);

// For LogSumExp, `out` must hold the maxima.
void reduce(const ReduceProblem& problem, const ReducePlan& plan);

}  // namespace torchops::cpu
