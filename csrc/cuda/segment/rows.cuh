// How a segment reduction finds its work and reads its terms.
#pragma once

#include "cuda/segment/columns.cuh"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {

__device__ __forceinline__ int64_t entry(IntArray array, int64_t i) { return array[i]; }

// An entry that fits 32 bits is the first word of either type, so no branch is needed.
__device__ __forceinline__ uint32_t entry(IntArray array, uint32_t i) {
  return load_at(static_cast<const uint32_t*>(array.data), i, array.wide ? 8 : 4);
}

// The numbers of the updates at the next kBatch places, which lie `step` apart. They are fetched
// while the rows of the batch before are in flight, also from one group to the next.
template <typename Place, int kBatch>
class UpdateQueue {
 public:
  __device__ __forceinline__ UpdateQueue(const Segments& segments, int step)
      : segments_(segments), step_(step) {}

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

 protected:
  const Segments& segments_;
  const int step_;
  Place updates_[kBatch];
};

// The type of a Job says where its terms come from. Those of a ScatterJob are stored in `src`;
// term_kernel.cuh adds a job whose terms are computed.
template <typename Job>
inline constexpr bool kHasStoredTerms = std::is_same_v<Job, ScatterJob>;

template <typename Job, typename Result>
struct JobTraits {
  using Term = Result;
  static constexpr int kFewerBlocks = 0;  // on a multiprocessor, for more registers each
};

template <typename Job, typename Result>
using TermOf = typename JobTraits<Job, Result>::Term;

// An UpdateQueue with read(key, first, end, columns, next, visit), which calls visit(terms, update)
// for the places first, first + step, ... before `end`, in order, and then aims at `next`. It needs
// aim(first) and first < end.
template <typename Job, typename Columns>
class TermReader;

// The rows of src: by update or through source_rows, and times the weights if there are any.
template <typename Columns>
class TermReader<ScatterJob, Columns>
    : public UpdateQueue<typename Columns::Place, Columns::kRowsInFlight> {
  using Value = typename Columns::Value;
  using Place = typename Columns::Place;
  using Queue = UpdateQueue<Place, Columns::kRowsInFlight>;
  using Queue::segments_;
  using Queue::step_;
  using Queue::updates_;

 public:
  using Queue::aim;

  __device__ __forceinline__ TermReader(const ScatterJob& job, const Segments& segments, int step)
      : Queue(segments, step), job_(job) {}

  template <typename Visit>
  __device__ __forceinline__ void read(int64_t /*key*/, Place first, Place end,
                                       const Columns& columns, Place next, Visit visit) {
    if (segments_.fused) {
      read_as<true>(first, end, columns, next, visit);
    } else {
      read_as<false>(first, end, columns, next, visit);
    }
  }

  // The same for one place, of a problem with neither source rows nor weights.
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
};

// TermReader::read on its own. The range of places may be empty.
template <typename Job, typename Columns, typename Visit>
__device__ __forceinline__ void for_each_row(const Job& job, const Segments& segments, int64_t key,
                                             int64_t first, int step, int64_t end,
                                             const Columns& columns, Visit visit) {
  if (first >= end) return;
  TermReader<Job, Columns> reader(job, segments, step);
  reader.aim(first);
  reader.read(key, first, end, columns, first, visit);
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
// A block starts with the tile of its own number, which saves it an atomic.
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
