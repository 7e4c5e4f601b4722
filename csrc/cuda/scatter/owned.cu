// Each block owns a tile of the outputs, some keys by some columns. It reads every index that
// could name them, accumulates the matches in its table, and writes their results. No block
// depends on another, so a small call is one launch without scratch.
//
// Chosen for small calls, where each block reads the whole index, and for an index with many
// outer rows, where a block reads only its own. Only the latter needs scratch: one flag.
#include "cuda/scatter/owned_plan.h"
#include "cuda/scatter/shared_table.cuh"

namespace torchops::cuda {
namespace {

using geometry::kTableThreads;

struct Tile {
  int64_t first_key, first_column;
  uint32_t keys, columns;
};

struct OwnedLayout : OwnedPlan {
  Divisor by_column_tiles, by_row_keys;
};

// Matches are few and far apart, so they are queued and then shared out evenly. An entry holds
// the key in its upper half, and the update, counted from the block's first, in its lower.
template <typename Cell, int kBatch>
__device__ __forceinline__ void deposit_rows(const ScatterJob& job, Table<Cell>& table,
                                             const Tile& tile, const Batch& batch,
                                             const uint32_t (&keys)[kBatch]) {
  const int64_t first = batch.first - threadIdx.x;
  static_assert(kBatch * kTableThreads <= geometry::kOwnedQueue);
  __shared__ int queued;
  auto* queue = static_cast<uint32_t*>(table.end());
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (batch.has(i) && keys[i] < tile.keys) {
      queue[atomicAdd(&queued, 1)] = keys[i] << 16 | (i * kTableThreads + threadIdx.x);
    }
  }
  __syncthreads();

  constexpr int kInFlight = 4;
  const int step = kTableThreads / tile.columns;
  const int column = threadIdx.x % tile.columns;
  const int count = threadIdx.x < step * tile.columns ? queued : 0;
  for (int entry = threadIdx.x / tile.columns; entry < count; entry += kInFlight * step) {
    typename Cell::Value values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t update = first + (queue[lesser(entry + i * step, count - 1)] & 0xffff);
      values[i] = *job.src.at<typename Cell::Value>(update, tile.first_column + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (entry + i * step >= count) continue;
      table.deposit((queue[entry + i * step] >> 16) * tile.columns + column, values[i]);
    }
  }
  __syncthreads();
}

__global__ void abandon_if_flagged(const __grid_constant__ ScatterJob job, const int32_t* flag) {
  if (*flag != 0) abandon(job, blockIdx.x, gridDim.x);
}

template <typename Cell>
__global__ __launch_bounds__(kTableThreads,
                             1) void scatter_owned(const __grid_constant__ ScatterJob job,
                                                   Cell cell, OwnedLayout plan, int32_t* flag) {
  const int64_t key_tile = plan.by_column_tiles.divide(blockIdx.x);
  Tile tile;
  tile.first_key = key_tile * plan.tile_keys;
  tile.first_column = (blockIdx.x - key_tile * plan.column_tiles) * plan.tile_columns;
  tile.keys = lesser<int64_t>(plan.tile_keys, job.index.keys() - tile.first_key);
  tile.columns = lesser<int64_t>(plan.tile_columns, job.width - tile.first_column);

  int64_t begin = 0;
  int64_t end = job.index.updates();
  if (!plan.scans_all) {
    const int64_t row_updates = job.index.length * job.index.inner;
    begin = plan.by_row_keys.divide(tile.first_key) * row_updates;
    end = (plan.by_row_keys.divide(tile.first_key + tile.keys - 1) + 1) * row_updates;
  }

  Table<Cell> table(job, cell, plan.plane_words);
  bool bad = job.failed_earlier() || (flag != nullptr && job.in_place && *flag != 0);
  const int cells = tile.keys * tile.columns;
  const auto locate = [&](uint32_t c) {
    const uint32_t key = tile.columns == 1 ? c : c / tile.columns;
    return Output{tile.first_key + key, tile.first_column + (c - key * tile.columns)};
  };
  table.prefetch_old_values(cells, locate);
  table.clear();
  __syncthreads();
  job.reader.visit(begin, end, tile.first_key, [&](const auto& reader) {
    constexpr int kBatch = KeyReader::kBestBatch;
    // Even after a bad index, the test on each key keeps to the table.
    if (job.width > 1) {
      for (int64_t first = begin; first < end; first += kBatch * kTableThreads) {
        const Batch batch(first + threadIdx.x, kTableThreads, end);
        uint32_t keys[kBatch] = {};
        if (batch.has(0)) bad |= !reader.read(batch, keys);
        deposit_rows(job, table, tile, batch, keys);
      }
      return;
    }
    for (int64_t first = begin + threadIdx.x; first < end; first += kBatch * kTableThreads) {
      const Batch batch(first, kTableThreads, end);
      typename Cell::Value values[kBatch];
      uint32_t keys[kBatch];
      job.load(batch, 0, values);
      bad |= !reader.read(batch, keys);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (batch.has(i) && keys[i] < tile.keys) table.deposit(keys[i], values[i]);
      }
    }
  });
  const auto old_values = table.fetch_old_values(cells, locate);
  if (table.close(bad)) {
    if (plan.scans_all || job.in_place) return abandon(job, blockIdx.x, gridDim.x);
    if (threadIdx.x == 0) atomicOr(flag, 1);
    return;
  }

  table.write_results(cells, locate, old_values);
}

}  // namespace

void run(const ScatterJob& job, const OwnedPlan& plan, Scratch scratch, const Context& context) {
  // Where no block sees the whole index, the caller's target needs it checked first. A new output
  // can be filled with NaN afterwards, which saves reading it twice.
  int32_t* flag = plan.scans_all ? nullptr : scratch.at<int32_t>(0);
  if (flag != nullptr) scratch.clear(sizeof(int32_t), context);
  if (flag != nullptr && job.in_place) flag_bad_index(job.index, flag, context);
  const OwnedLayout layout{plan, Divisor(plan.column_tiles),
                           Divisor(job.index.slots * job.index.inner)};
  const Grid grid{dim3(plan.key_tiles * plan.column_tiles), kTableThreads,
                  size_t(plan.shared_bytes)};
  visit_cell(job, [&]<typename Cell>(Cell cell) {
    launch<scatter_owned<Cell>>(context, grid, job, cell, layout, flag);
  });
  if (flag != nullptr && !job.in_place) {
    launch<abandon_if_flagged>(context, {dim3(context.limits.multiprocessors), kTableThreads}, job,
                               flag);
  }
}

}  // namespace torchops::cuda
