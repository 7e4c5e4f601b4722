// How a segment reduction finds its work and reads its rows.
#pragma once

#include "cuda/segment/columns.cuh"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {

__device__ __forceinline__ int64_t entry(IntArray array, int64_t i) { return array[i]; }

// An entry that fits 32 bits is the first word of either type, so no branch is needed.
__device__ __forceinline__ uint32_t entry(IntArray array, uint32_t i) {
  return load_at(static_cast<const uint32_t*>(array.data), i, array.wide ? 8 : 4);
}

// Reads rows in the order of a group list, a batch at a time. The numbers of the next batch's
// updates are fetched while this batch's rows are in flight, also from one group to the next.
template <typename Columns>
class RowReader {
 public:
  using Value = typename Columns::Value;
  using Place = typename Columns::Place;

  __device__ __forceinline__ RowReader(const ScatterJob& job, const Segments& segments, int step)
      : job_(job), segments_(segments), step_(step) {}

  // Prepares for a read that starts at `first`, which may be any place.
  __device__ __forceinline__ void aim(Place first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      updates_[i] = lesser<Place>(first + i * step_, segments_.last_place);
    }
    if (!segments_.list.order) return;
#pragma unroll
    for (Place& update : updates_) update = entry(segments_.list.order, update);
  }

  // Calls visit(terms, update) for the places first, first + step, ... before `end`, in order,
  // then aims at `next`. Needs aim(first) and first < end.
  template <typename Visit>
  __device__ __forceinline__ void read(Place first, Place end, const Columns& columns, Place next,
                                       Visit visit) {
    if (segments_.fused) {
      read_as<true>(first, end, columns, next, visit);
    } else {
      read_as<false>(first, end, columns, next, visit);
    }
  }

  // The same for one place, of a problem that is not fused.
  __device__ __forceinline__ typename Columns::Row read_one(const Columns& columns, Place next) {
    const auto loaded = columns.template load_constant<true>(
        row_at(columns.start(job_.src), updates_[0], job_.src.row_stride), job_.src);
    aim(next);
    return Columns::unpack(loaded);
  }

 private:
  static constexpr int kBatch = Columns::kRowsInFlight;

  template <bool kFused, typename Visit>
  __device__ __forceinline__ void read_as(Place first, Place end, const Columns& columns,
                                          Place next, Visit visit) {
    const Value* const source = columns.start(job_.src);
    const bool weighted = kFused && kIsFloat<Value> && job_.weights != nullptr;
#pragma unroll 1
    for (bool more = true; more;) {
      const Place count = end - first;
      const auto has = [&](int i) { return i * step_ < count; };
      Place updates[kBatch];
      Value weights[kBatch] = {};
      typename Columns::Raw loaded[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) updates[i] = !kFused || has(i) ? updates_[i] : updates_[0];
      std::conditional_t<kFused, int64_t, Place> rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        rows[i] = updates[i];
        if (weighted) weights[i] = static_cast<const Value*>(job_.weights)[updates[i]];
      }
      if constexpr (kFused) {
        if (job_.source_rows) look_up(job_.source_rows, rows, [&](int i) { return updates[i]; });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (has(i))
          loaded[i] = columns.template load_constant<!kFused>(
              row_at(source, rows[i], job_.src.row_stride), job_.src);
      }
      more = count > kBatch * step_;
      first += kBatch * step_;
      aim(more ? first : next);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!has(i)) continue;
        auto row = Columns::unpack(loaded[i]);
        if constexpr (kFused && kIsFloat<Value>) {
          if (weighted) {
#pragma unroll
            for (Value& value : row.values) value = rounded_product(weights[i], value);
          }
        }
        visit(row, updates[i]);
      }
    }
  }

  const ScatterJob& job_;
  const Segments& segments_;
  const int step_;
  Place updates_[kBatch];
};

// One read, of places that may be none.
template <typename Columns, typename Visit>
__device__ __forceinline__ void for_each_row(const ScatterJob& job, const Segments& segments,
                                             int64_t first, int step, int64_t end,
                                             const Columns& columns, Visit visit) {
  if (first >= end) return;
  RowReader<Columns> reader(job, segments, step);
  reader.aim(first);
  reader.read(first, end, columns, first, visit);
}

template <typename T, typename Place = int64_t>
using OneColumn = AdjacentColumns<T, 1, Place>;

// The rows [begin, end) of a long group, by a tile of its columns.
struct LongTile {
  Group group;
  int64_t begin, end;
  int64_t first_column;
  int64_t first_partial;  // the tile's `chunks` partials are adjacent
  int columns, chunk, chunks;
};

inline __device__ __noinline__ void describe_long_tile(const ScatterJob& job,
                                                       const Segments& segments, int64_t number,
                                                       LongTile& tile) {
  const LongTask task = segments.tasks[number / segments.tiles];
  const int64_t column_tile = number % segments.tiles;
  const int full_columns = segments.tile_lanes * segments.vector;
  const Group group = segments.list[task.group];
  const int chunks = segments.chunks_of(group.end - group.begin);
  const int64_t rows = ceil_div(group.end - group.begin, chunks);
  tile.group = group;
  tile.begin = group.begin + task.chunk * rows;
  tile.end = lesser(tile.begin + rows, group.end);
  tile.first_column = column_tile * full_columns;
  tile.first_partial = task.first_partial * segments.tiles + column_tile * chunks;
  tile.columns = static_cast<int>(lesser<int64_t>(full_columns, job.width - tile.first_column));
  tile.chunk = task.chunk;
  tile.chunks = chunks;
}

// Claims the next tile for the whole block; `tile` is in shared memory. False when none is left.
// A block's first is its own, which saves it a wait.
__device__ __forceinline__ bool take_long_tile(const ScatterJob& job, const Segments& segments,
                                               bool is_first, LongTile& tile) {
  __syncthreads();
  bool found = false;
  if (threadIdx.x == 0) {
    const int64_t number =
        is_first ? blockIdx.x : segments.long_blocks + atomicAdd(&segments.header->next_task, 1);
    found = number < static_cast<int64_t>(segments.header->tasks) * segments.tiles;
    if (found) describe_long_tile(job, segments, number, tile);
  }
  return __syncthreads_or(found);
}

}  // namespace torchops::cuda
