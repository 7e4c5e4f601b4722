// Each block accumulates a share of the updates into its own table of every output.
// The tables merge into totals, which the last block to finish rounds.
//
// A warp takes whole rows, one column for each lane. Where there is room, each of its rows has
// its own replica of the table, in its own banks: then no two lanes ever meet, however the index
// is skewed.
//
// Chosen when the outputs fit in shared memory and the call is too large for `owned`.
// Needs scratch for one table of totals.
#include "cuda/scatter/shared_table.cuh"
#include "cuda/scatter/table_plan.h"

namespace torchops::cuda {
namespace {

using geometry::kTableThreads;

struct TableHeader {
  Merging merging;
  int32_t fault;
};

template <typename Cell>
__global__ __launch_bounds__(kTableThreads,
                             1) void scatter_table(const __grid_constant__ ScatterJob job,
                                                   Cell cell, TablePlan plan, TableHeader* header,
                                                   int64_t* totals) {
  Table<Cell> table(job, cell, plan.plane_words);
  table.clear();
  __syncthreads();

  const int width = static_cast<int>(job.width);
  const int warp_rows = kWarp / width;
  const int lane_row = threadIdx.x % kWarp / width;
  const int column = threadIdx.x % kWarp % width;
  const int lane_cell = lane_row % plan.replicas * width + column;
  const int step = kTableThreads / kWarp * warp_rows;
  const int64_t updates = lane_row < warp_rows ? job.index.updates() : 0;

  bool bad = false;
  job.reader.visit(0, job.index.updates(), 0, [&](const auto& reader) {
    constexpr int kBatch = KeyReader::kBestBatch;
    const int64_t block_rows = step * kBatch;
    for (int64_t first = blockIdx.x * block_rows + threadIdx.x / kWarp * warp_rows + lane_row;
         first < updates; first += gridDim.x * block_rows) {
      const Batch batch(first, step, updates);
      typename Cell::Value values[kBatch];
      uint32_t keys[kBatch];
      job.load(batch, column, values);
      bad = !reader.read(batch, keys);
      if (bad) break;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (batch.has(i)) table.deposit(keys[i] * plan.key_words + lane_cell, values[i]);
      }
    }
  });
  if (table.close(bad) && threadIdx.x == 0) atomicOr(&header->fault, 1);

  const int cells = static_cast<int>(job.index.keys()) * width;
  table.merge_into(totals, cells, cells, plan.replicas, width,
                   [&](int c) { return c / width * plan.key_words + c % width; });
  if (!table.is_last_to_merge(header->merging, gridDim.x)) return;
  if (header->fault != 0 || job.failed_earlier()) return abandon(job, 0, 1);
  table.write_totals(
      totals, cells, [&](int c) { return Output{c / width, c % width}; }, header->merging.used);
}

}  // namespace

void run(const ScatterJob& job, const TablePlan& plan, Scratch scratch, const Context& context) {
  scratch.clear(plan.cleared_bytes, context);
  visit_cell(job, [&]<typename Cell>(Cell cell) {
    launch<scatter_table<Cell>>(
        context, {dim3(plan.blocks), kTableThreads, size_t(plan.shared_bytes)}, job, cell, plan,
        scratch.at<TableHeader>(0), scratch.at<int64_t>(plan.totals_at));
  });
}

}  // namespace torchops::cuda
