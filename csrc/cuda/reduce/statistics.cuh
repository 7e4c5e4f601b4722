// Runs a statistic's reducer on whichever strategy was planned.
#pragma once

#include "cuda/reduce/columns.cuh"
#include "cuda/reduce/rows.cuh"
#include "cuda/reduce/short_columns.cuh"
#include "cuda/reduce/short_rows.cuh"
#include "cuda/reduce/splits.cuh"

namespace torchops::cuda {

template <typename Reducer>
void launch_statistic(const ReduceJob& job, const Reducer& reducer, ReduceKernel kernel,
                      const Context& context) {
  const Grid grid{job.blocks(), kReduceThreads};
  if (kernel == ReduceKernel::ShortRows) {
    launch<short_rows_kernel<Reducer>>(context, grid, job, reducer);
  } else if (kernel == ReduceKernel::Rows) {
    launch<rows_kernel<Reducer>>(context, grid, job, reducer);
  } else if (kernel == ReduceKernel::ShortColumns) {
    launch<short_columns_kernel<Reducer>>(context, grid, job, reducer);
  } else if (kernel == ReduceKernel::Columns) {
    constexpr int kColumns = columns_per_thread(sizeof(typename Reducer::Element));
    launch<columns_kernel<Reducer, kColumns>>(context, grid, job, reducer);
  } else {
    launch<columns_kernel<Reducer, 1>>(context, grid, job, reducer);
  }
  if (job.partials != nullptr && job.stream_slot < 0) launch_merge(job, reducer, context);
}

}  // namespace torchops::cuda
