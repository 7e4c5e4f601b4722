// How a gather finds its work and reads its rows.
#pragma once

#include "cuda/gather.cuh"

namespace torchops::cuda {

// Neighbouring elements, moved with one instruction.
template <typename T, int kCount>
struct Pack {
  static constexpr int kBytes = sizeof(T) * kCount;
  // Packed words, so that small elements take no register each while their load is in flight.
  using Raw = std::conditional_t<kCount == 1, T, std::conditional_t<kBytes == 16, uint4, uint2>>;
  T values[kCount];

  __device__ __forceinline__ static Raw load(const T* from) {
    return *reinterpret_cast<const Raw*>(from);
  }

  __device__ __forceinline__ void store(T* to) const {
    *reinterpret_cast<Raw*>(to) = bit_cast<Raw>(*this);
  }
};

template <typename Value, int kVector, bool kWeighted, typename Visit>
__device__ __forceinline__ void visit_rows(const ScatterJob& job, IntArray order, int64_t first,
                                           int step, int64_t end, int64_t column, Visit visit) {
  using Row = Pack<Value, kVector>;
  constexpr int kBatch = 4;
  const Value* const source = job.src.at<Value>(0, column);
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    const Batch batch(first, step, end);
    int64_t updates[kBatch];
    int64_t rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) updates[i] = first + batch.distance(i);
    if (order) look_up(order, updates, [&](int i) { return updates[i]; });
    Value weights[kBatch];
    if constexpr (kWeighted) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        weights[i] = static_cast<const Value*>(job.weights)[updates[i]];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = updates[i];
    if (job.source_rows) look_up(job.source_rows, rows, [&](int i) { return updates[i]; });
    typename Row::Raw loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (batch.has(i)) loaded[i] = Row::load(source + rows[i] * job.src.row_stride);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!batch.has(i)) continue;
      auto row = bit_cast<Row>(loaded[i]);
      if constexpr (kWeighted) {
#pragma unroll
        for (Value& value : row.values) value = rounded_product(weights[i], value);
      }
      visit(row, updates[i]);
    }
  }
}

// Calls visit(terms, update) for the updates order[first], order[first + step], ... before `end`,
// in that order, with several loads in flight.
template <typename Value, int kVector, typename Visit>
__device__ __forceinline__ void for_each_row(const ScatterJob& job, IntArray order, int64_t first,
                                             int step, int64_t end, int64_t column, Visit visit) {
  if constexpr (kIsFloat<Value>) {
    if (job.weights != nullptr) {
      return visit_rows<Value, kVector, true>(job, order, first, step, end, column, visit);
    }
  }
  visit_rows<Value, kVector, false>(job, order, first, step, end, column, visit);
}

// The rows [begin, end) of a long group, by a tile of its columns.
struct LongTile {
  Group group;
  int64_t begin, end;
  int64_t first_column;
  int64_t first_partial;  // the tile's `chunks` partials are adjacent
  int columns, chunk, chunks;
};

inline __device__ __noinline__ void describe_long_tile(const ScatterJob& job, const Gather& gather,
                                                       int64_t number, LongTile& tile) {
  const LongTask task = gather.tasks[number / gather.tiles];
  const int64_t column_tile = number % gather.tiles;
  const int full_columns = gather.tile_lanes * gather.vector;
  const Group group = gather.list[task.group];
  const int chunks = gather.chunks_of(group.end - group.begin);
  const int64_t rows = ceil_div(group.end - group.begin, chunks);
  tile.group = group;
  tile.begin = group.begin + task.chunk * rows;
  tile.end = lesser(tile.begin + rows, group.end);
  tile.first_column = column_tile * full_columns;
  tile.first_partial = task.first_partial * gather.tiles + column_tile * chunks;
  tile.columns = static_cast<int>(lesser<int64_t>(full_columns, job.width - tile.first_column));
  tile.chunk = task.chunk;
  tile.chunks = chunks;
}

// Claims the next tile for the whole block; `tile` is in shared memory. False when none is left.
__device__ __forceinline__ bool take_long_tile(const ScatterJob& job, const Gather& gather,
                                               LongTile& tile) {
  __syncthreads();
  bool found = false;
  if (threadIdx.x == 0) {
    const auto number = static_cast<int64_t>(atomicAdd(&gather.header->next_task, 1));
    found = number < static_cast<int64_t>(gather.header->tasks) * gather.tiles;
    if (found) describe_long_tile(job, gather, number, tile);
  }
  return __syncthreads_or(found);
}

}  // namespace torchops::cuda
