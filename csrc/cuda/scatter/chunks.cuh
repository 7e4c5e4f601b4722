// The first step of `partition` and `binned`, and how their second reads what it leaves.
//
// The outputs are dealt out to tiles that fit in shared memory, in lines of 32 so that a busy range
// spreads over all tiles. Each chunk of the updates is sorted by tile, by itself, which needs no
// histogram of the whole index and writes only whole lines. A tile's elements are then its span
// of every chunk. A heavy tile is split into parts, for several blocks.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/scatter/chunks_plan.h"
#include "cuda/scatter/job.cuh"

namespace torchops::cuda {

struct Slice {
  uint16_t begin, count;
};

enum ChunkFlags { kBadIndex = 1, kMayBeHeavy = 2 };

struct Chunks : ChunkPlan {
  int32_t* loads;   // elements, by sorting block and tile
  int32_t* flags;   // ChunkFlags, for each sorting block; then a count of the tiles taken
  uint32_t* spans;  // (chunk, tile)
  void* values;
  uint16_t* cells;

  Chunks(const ChunkPlan& plan, Scratch scratch)
      : ChunkPlan(plan),
        loads(scratch.at<int32_t>(plan.loads_at)),
        flags(scratch.at<int32_t>(plan.flags_at)),
        spans(scratch.at<uint32_t>(plan.spans_at)),
        values(scratch.at<void>(plan.values_at)),
        cells(scratch.at<uint16_t>(plan.cells_at)) {}

  // The output that a tile's cell stands for, as key × width + column.
  __device__ __forceinline__ uint32_t output(int tile, uint32_t cell) const {
    return (cell / kWarp * tiles + tile) * kWarp + cell % kWarp;
  }

  __device__ __forceinline__ Slice slice(int chunk, int tile) const {
    return bit_cast<Slice>(chunk < count ? spans[int64_t{chunk} * tiles + tile] : 0U);
  }
};

// Also clears the first `cleared_bytes` of the scratch, for the kernels that follow.
void sort_chunks(const ScatterJob& job, const Chunks& chunks, Scratch scratch,
                 int64_t cleared_bytes, const Context& context);

// A block's share: the chunks part, part + parts, ... of a tile. None if parts is 0.
// Aligned, or its load from shared memory would take in a word that another thread writes.
struct alignas(16) Share {
  int tile, part, parts;
  int pool_slot;  // negative unless the tile has more than split_elements
};

// Which tiles the sort found heavy or empty, and whether it met a bad index. All kTableThreads of
// a block must make each call together, and every block gets the same picture.
class Survey {
 public:
  __device__ __forceinline__ explicit Survey(const Chunks& chunks) {
    const int flags = threadIdx.x < chunks.blocks ? chunks.flags[threadIdx.x] : 0;
    has_bad_index = __syncthreads_or(flags & kBadIndex);
    if (!__syncthreads_or(flags & kMayBeHeavy)) return;
    const int load = load_of_my_tile(chunks);
    const bool is_heavy = load > chunks.heavy_elements;
    __shared__ int heavy_load;
    if (threadIdx.x == 0) heavy_load = 0;
    const int heavy_tiles = __syncthreads_count(is_heavy);
    has_heavy_tiles = heavy_tiles > 0;
    if (is_heavy) atomicAdd(&heavy_load, load);
    __syncthreads();
    is_empty_ = load == 0;
    if (!is_heavy) return;
    // Each heavy tile gets a block, and the other blocks are shared out by load.
    const int64_t spare_blocks = greater(static_cast<int>(gridDim.x) - heavy_tiles, 0);
    has_pool_slot_ = load > chunks.split_elements;
    parts_ = !has_pool_slot_
                 ? 1
                 : lesser<int>(1 + spare_blocks * load / heavy_load, load / chunks.part_elements);
  }

  // The block's next tile that is not heavy, after `tile`, which is negative at first. None is
  // left once that is chunks.tiles or more. Uneven work is handed out as blocks come free.
  __device__ __forceinline__ int next_light_tile(const Chunks& chunks, int tile) const {
    if (!has_heavy_tiles) return tile < 0 ? blockIdx.x : tile + gridDim.x;
    __shared__ int taken;
    do {
      if (threadIdx.x == 0) taken = atomicAdd(chunks.flags + chunks.blocks, 1);
      __syncthreads();
      tile = taken;
    } while (__syncthreads_or(threadIdx.x == tile && parts_ > 0));
    return tile;
  }

  __device__ __forceinline__ bool is_known_empty(int tile) const {
    return has_heavy_tiles && __syncthreads_or(threadIdx.x == tile && is_empty_);
  }

  // The part numbered `number`, counting those of all heavy tiles.
  __device__ __forceinline__ Share find_part(int number) const {
    using Scan = cub::BlockScan<int, geometry::kTableThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage scan_storage;
    __shared__ Share share;
    if (threadIdx.x == 0) share = {};
    int before;  // of the earlier tiles: pool slots in the upper half, parts in the lower
    Scan(scan_storage).ExclusiveSum(parts_ + (has_pool_slot_ ? 1 << 16 : 0), before);
    const int part = number - (before & 0xffff);
    if (part >= 0 && part < parts_)
      share = {int(threadIdx.x), part, parts_, has_pool_slot_ ? before >> 16 : -1};
    __syncthreads();
    return share;
  }

  bool has_bad_index = false;
  bool has_heavy_tiles = false;

 private:
  // Borrows kSurveyBytes of the dynamic shared memory.
  __device__ __forceinline__ static int load_of_my_tile(const Chunks& chunks) {
    extern __shared__ uint4 survey_memory[];
    auto* loads = reinterpret_cast<int*>(survey_memory);
    loads[threadIdx.x] = 0;
    __syncthreads();
    const int vectors = chunks.loads_stride / 4;
    const int step = geometry::kTableThreads / vectors * vectors;
    const int count = threadIdx.x < step ? chunks.blocks * vectors : 0;
    int4 sum{};
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += step) {
      const int4 part = reinterpret_cast<const int4*>(chunks.loads)[i];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    int* tile = loads + threadIdx.x % vectors * 4;
    for (const int part : {sum.x, sum.y, sum.z, sum.w}) {
      if (part != 0) atomicAdd(tile, part);
      ++tile;
    }
    __syncthreads();
    return loads[threadIdx.x];
  }

  // Thread t holds these for tile t.
  int parts_ = 0;
  bool has_pool_slot_ = false;
  bool is_empty_ = false;
};

// Reads a share's elements, with a whole block of kTableThreads. There must be a barrier between
// making it and reading, and another before the next is made.
template <typename Value>
class ShareReader {
 public:
  static constexpr int kCapacity = geometry::chunk_capacity(sizeof(Value));

  __device__ __forceinline__ ShareReader(const Chunks& chunks, const Share& share)
      : chunks_(chunks),
        share_(share),
        first_(share.parts == 0 ? chunks.count : share.part),
        next_(chunks.slice(my_chunk(), share.tile)) {
    if (threadIdx.x == 0) queue().size = 0;
  }

  // Whole warps call visit(active, cell, value, at); `at` is the element's place among the chunks.
  // Each lane brings one span, but long ones are put aside, for all warps to take a piece of.
  template <typename Visit>
  __device__ __forceinline__ void read(Visit visit) {
    for (int taken = 0;;) {
      Span span{};
      if (first_ < chunks_.count) {
        span = {static_cast<uint32_t>(my_chunk()) * kCapacity + next_.begin, next_.count};
        first_ += geometry::kTableThreads * share_.parts;
        next_ = chunks_.slice(my_chunk(), share_.tile);
        const int slot = span.count > kPiece ? atomicAdd(&queue().size, 1) : kQueued;
        if (slot < kQueued) {
          queue().spans[slot] = span;
          span.count = 0;
        }
      } else {
        if (taken == 0) __syncthreads();
        const int queued = lesser(queue().size, kQueued);
        if (taken >= queued) return;
        if (taken + lane() < queued) span = queue().spans[taken + lane()];
        const int skipped = (warp() + lane() * kPieceStride) % kWarps * kPiece;
        span = {span.begin + skipped, greater(lesser(span.count - skipped, kPiece), 0)};
        taken += kWarp;
      }
      walk(span, visit);
    }
  }

 private:
  static constexpr int kBatch = 8;
  static constexpr int kPiece = kBatch * kWarp;
  static constexpr int kWarps = geometry::kTableThreads / kWarp;
  static_assert(kWarps * kPiece >= kCapacity);
  // Odd and near the golden section, so that the first pieces of any few spans miss each other.
  static constexpr int kPieceStride = 13;
  // More long spans than this keep every warp busy where they are.
  static constexpr int kQueued = 128;

  struct Span {
    uint32_t begin;
    int count;
  };

  struct Queue {
    Span spans[kQueued];
    int size;
  };

  __device__ __forceinline__ static Queue& queue() {
    __shared__ Queue shared;
    return shared;
  }

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static int warp() { return threadIdx.x / kWarp; }

  // Neighbouring chunks go to different warps, so that all have work.
  __device__ __forceinline__ int my_chunk() const {
    return first_ + (lane() * kWarps + warp()) * share_.parts;
  }

  // The warp walks its spans as if they were joined, so that short ones leave no lane idle.
  template <typename Visit>
  __device__ __forceinline__ void walk(Span span, Visit visit) const {
    int end = span.count;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane() >= distance) end += earlier;
    }
    const int total = __shfl_sync(kAllLanes, end, kWarp - 1);
    const uint32_t shift = span.begin - (end - span.count);

    for (int first = 0; first < total; first += kPiece) {
      Value values[kBatch];
      uint32_t cells[kBatch];
      uint32_t places[kBatch];
      const int last = lesser(first + kPiece, total) - 1;
      const uint32_t earlier_spans = __ballot_sync(kAllLanes, end <= first);
      if (earlier_spans == __ballot_sync(kAllLanes, end <= last)) {
        const uint32_t only_shift = __shfl_sync(kAllLanes, shift, __popc(earlier_spans));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          places[i] = only_shift + lesser(first + i * kWarp + lane(), last);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int item = lesser(first + i * kWarp + lane(), last);
          int owner = 0;
#pragma unroll
          for (int half = kWarp / 2; half > 0; half /= 2) {
            if (__shfl_sync(kAllLanes, end, owner + half - 1) <= item) owner += half;
          }
          places[i] = __shfl_sync(kAllLanes, shift, owner) + item;
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        values[i] = static_cast<const Value*>(chunks_.values)[places[i]];
        cells[i] = chunks_.cells[places[i]];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        visit(first + i * kWarp + lane() < total, cells[i], values[i], places[i]);
      }
    }
  }

  const Chunks& chunks_;
  const Share& share_;
  int first_;
  Slice next_;
};

}  // namespace torchops::cuda
