// Each thread takes several whole outputs, a block's width apart, at any strides. That keeps loads
// in flight although each output has few, and there is nothing to merge.
//
// Chosen when: one axis of at most kShortColumnsMaxTerms is reduced, the rows do not lie back to
// back, and the columns kernel cannot run.
#pragma once

#include "cuda/reduce/block.cuh"

namespace torchops::cuda {

template <typename Reducer>
__global__
__launch_bounds__(kReduceThreads, kReduceBlocksPerMultiprocessor) void short_columns_kernel(
    const __grid_constant__ ReduceJob job, const __grid_constant__ Reducer reducer) {
  using Element = typename Reducer::Element;
  constexpr int kOutputs = kShortColumnsPerThread;
  constexpr int kBatch = loads_per_batch(sizeof(Element)) / kOutputs;
  __shared__ BlockMemory<Reducer, 1> shared;
  const ReduceProblem& problem = job.problem;
  const auto* in = static_cast<const Element*>(problem.in);
  const int64_t first = job.first_output() + threadIdx.x;

  // A thread past the end repeats the last output, which spares the loop a test.
  Offsets offsets[kOutputs];
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    offsets[i] = problem.kept.locate(lesser(first + i * kReduceThreads, problem.outputs - 1));
  }
  typename Reducer::State states[kOutputs]{};
  if constexpr (Reducer::kShifts) {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) states[i].set_shift(reducer.shift_of(job, offsets[i]));
  }
  const int terms = static_cast<int>(problem.terms);
#pragma unroll 1
  for (int start = 0; start < terms; start += kBatch) {
    Element batch[kBatch][kOutputs];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (start + k >= terms) break;
      const Element* row = in + (start + k) * problem.reduced[0].stride;
      for (int i = 0; i < kOutputs; ++i) batch[k][i] = row[offsets[i].in];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (start + k >= terms) break;
      add_across(reducer, states, batch[k], start + k);
    }
  }

  bool proved = true;
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    if (first + i * kReduceThreads >= problem.outputs) break;
    proved &= store_result(job, reducer, offsets[i], states[i]);
  }
  redo_if_unproved(job, reducer, proved, &shared);
}

}  // namespace torchops::cuda
