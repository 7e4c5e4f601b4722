// Many narrow slots. The outputs are dealt out to tiles that fit in shared memory, in lines of 32
// so that a busy range of slots spreads over all tiles.
//
// The first kernel sorts each chunk of the updates by tile, by itself, and notes each tile's
// segment in it. That needs no histogram of the whole index and writes only whole lines. In the
// second, a block accumulates one tile from its segment of every chunk. A heavy tile is split
// into parts, which merge in a pool of totals.
//
// Chosen when rows are narrow, the outputs fill at most kMaxTiles tiles, and most get updates.
#include <cub/block/block_scan.cuh>

#include "cuda/shared_table.cuh"

namespace torchops::cuda {
namespace {

using geometry::kChunkThreads;
using geometry::kMaxTiles;
using geometry::kTableThreads;

struct Segment {
  uint16_t begin, count;
};

enum Flags { kBadIndex = 1, kMayBeHeavy = 2 };

struct Partition : PartitionPlan {
  // ceil(2^32 / tiles), which divides exactly since lines × tiles < 2^32.
  uint32_t tile_reciprocal;
  uint4* cleared;  // the arrivals and the pool, which the first kernel clears for the second
  int32_t* loads;  // elements, by block of the first kernel and tile
  int32_t* arrivals;
  int64_t* pool;
  int32_t* flags;      // Flags, for each block of the first kernel
  uint32_t* segments;  // (chunk, tile)
  void* values;
  uint16_t* cells;
};

template <typename Bits>
struct alignas(16) Chunk {
  static constexpr int kCapacity = geometry::chunk_capacity(sizeof(Bits));
  Bits values[kCapacity];
  uint16_t cells[kCapacity];
  uint32_t cursors[kMaxTiles];
};

template <typename T>
__device__ __forceinline__ void copy_lines(T* target, const T* source, int count) {
  for (int line = threadIdx.x; line * sizeof(uint4) < count * sizeof(T); line += kChunkThreads) {
    reinterpret_cast<uint4*>(target)[line] = reinterpret_cast<const uint4*>(source)[line];
  }
}

template <typename Bits>
__global__ __launch_bounds__(kChunkThreads,
                             2) void sort_chunks(const __grid_constant__ ScatterJob job,
                                                 Partition partition) {
  constexpr int kCapacity = Chunk<Bits>::kCapacity;
  constexpr int kItems = kCapacity / kChunkThreads;
  using Scan = cub::BlockScan<uint32_t, kChunkThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  extern __shared__ uint4 chunk_memory[];
  auto& staged = *reinterpret_cast<Chunk<Bits>*>(chunk_memory);

  const int width = static_cast<int>(job.width);
  const int step = kChunkThreads / width;
  const int column = threadIdx.x % width;
  const int64_t updates = threadIdx.x < step * width ? job.index.updates() : 0;
  uint32_t* const my_cursors = staged.cursors + 2 * threadIdx.x;
  uint32_t loads[2] = {};
  bool bad = false;

  for (int chunk = blockIdx.x; chunk < partition.chunks; chunk += gridDim.x) {
    my_cursors[0] = my_cursors[1] = 0;
    __syncthreads();
    uint32_t places[kItems] = {};  // keys, then the tile above the cell
    Batch batch(int64_t{chunk} * kItems * step + threadIdx.x / width, step, updates);
    asm("" : "+r"(batch.step));  // or its multiples are hoisted, and take a register each
    if (batch.has(0)) bad |= !job.reader.read(batch, places);
    if (bad) batch.count = 0;

#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t output = places[i] * width + column;
      const uint32_t turn = __umulhi(output / kWarp, partition.tile_reciprocal);
      const uint32_t tile = output / kWarp - turn * partition.tiles;
      places[i] = tile << 16 | (turn * kWarp + output % kWarp);
      if (batch.has(i)) atomicAdd(&staged.cursors[tile], 1);
    }
    Bits values[kItems] = {};
    if (batch.has(0)) job.load(batch, column, values);
    __syncthreads();

    uint32_t counts[2] = {my_cursors[0], my_cursors[1]};
    uint32_t begins[2];
    uint32_t total;
    Scan(scan_storage).ExclusiveSum(counts, begins, total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      my_cursors[i] = begins[i];
      loads[i] += counts[i];
      const int tile = 2 * threadIdx.x + i;
      if (tile < partition.tiles) {
        partition.segments[int64_t{chunk} * partition.tiles + tile] =
            bit_cast<uint32_t>(Segment{uint16_t(begins[i]), uint16_t(counts[i])});
      }
    }
    const bool has_one_tile = __syncthreads_or(greater(counts[0], counts[1]) == kCapacity);

#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (!batch.has(i)) continue;
      // If one tile has the whole chunk, its cursor would take the threads one at a time.
      const uint32_t at = has_one_tile ? i * kChunkThreads + threadIdx.x
                                       : atomicAdd(&staged.cursors[places[i] >> 16], 1);
      staged.values[at] = values[i];
      staged.cells[at] = static_cast<uint16_t>(places[i]);
    }
    __syncthreads();
    copy_lines(static_cast<Bits*>(partition.values) + int64_t{chunk} * kCapacity, staged.values,
               total);
    copy_lines(partition.cells + int64_t{chunk} * kCapacity, staged.cells, total);
  }

  // A heavy tile has more than its part of that load in at least one block.
  const bool may_be_heavy =
      __syncthreads_or(greater(loads[0], loads[1]) > partition.heavy_elements / gridDim.x);
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0)
    partition.flags[blockIdx.x] = (bad ? kBadIndex : 0) | (may_be_heavy ? kMayBeHeavy : 0);
  for (int i = 0; i < 2; ++i) {
    const int tile = 2 * threadIdx.x + i;
    if (tile < partition.tiles) partition.loads[blockIdx.x * partition.tiles + tile] = loads[i];
  }
  for (int64_t line = blockIdx.x * kChunkThreads + threadIdx.x;
       line * sizeof(uint4) < partition.cleared_bytes; line += gridDim.x * kChunkThreads) {
    partition.cleared[line] = {};
  }
}

// A block's share: the chunks part, part + parts, ... of a tile. None if parts is 0.
struct Share {
  int tile, part, parts, pool_slot;
};

// The part numbered `number`, counting those of all heavy tiles. Thread t brings the parts of tile
// t.
__device__ __forceinline__ Share find_part(int parts, int number) {
  using Scan = cub::BlockScan<int, kTableThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ Share share;
  if (threadIdx.x == 0) share = {};
  int before;  // heavy tiles above parts
  Scan(scan_storage).ExclusiveSum(parts + (parts > 0 ? 1 << 16 : 0), before);
  const int part = number - (before & 0xffff);
  if (part >= 0 && part < parts) share = {static_cast<int>(threadIdx.x), part, parts, before >> 16};
  __syncthreads();
  return share;
}

// A heavy tile mostly has one busy cell, for which lanes would queue. This guesses it from the
// share's first segment; each lane then adds its updates to a spare cell of its own.
__device__ __forceinline__ uint32_t find_hot_cell(const Partition& partition, const Share& share,
                                                  int capacity) {
  if (share.part >= partition.chunks) return 0;
  const auto segment =
      bit_cast<Segment>(partition.segments[int64_t{share.part} * partition.tiles + share.tile]);
  if (segment.count == 0) return 0;
  const int sampled = segment.begin + threadIdx.x % kWarp * segment.count / kWarp;
  const uint32_t cell = partition.cells[share.part * capacity + sampled];
  uint32_t best = __popc(__match_any_sync(kAllLanes, cell)) << 16 | cell;
  for (int distance = 1; distance < kWarp; distance *= 2)
    best = greater(best, __shfl_xor_sync(kAllLanes, best, distance));
  return best & 0xffff;
}

// Each lane brings one segment. The warp walks them as if they were joined, so that short ones
// leave no lane idle. If `shared`, every warp brings the same segments, and takes a part.
template <typename Cell>
__device__ __forceinline__ void deposit_segments(Table<Cell>& table, const Partition& partition,
                                                 uint32_t begin, int count, bool shared,
                                                 uint32_t hot_cell) {
  constexpr int kBatch = 8;
  const int lane = threadIdx.x % kWarp;
  int end = count;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += earlier;
  }
  const int total = __shfl_sync(kAllLanes, end, kWarp - 1);
  const uint32_t shift = begin - (end - count);

  const int start = shared ? (threadIdx.x - lane) * kBatch : 0;
  for (int first = start; first < total; first += kBatch * (shared ? kTableThreads : kWarp)) {
    typename Cell::Value values[kBatch];
    uint32_t cells[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int item = lesser(first + i * kWarp + lane, total - 1);
      int owner = 0;
#pragma unroll
      for (int half = kWarp / 2; half > 0; half /= 2) {
        if (__shfl_sync(kAllLanes, end, owner + half - 1) <= item) owner += half;
      }
      const uint32_t at = __shfl_sync(kAllLanes, shift, owner) + item;
      values[i] = static_cast<const typename Cell::Value*>(partition.values)[at];
      cells[i] = partition.cells[at];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarp + lane < total)
        table.deposit(cells[i] == hot_cell ? partition.tile_cells + lane : cells[i], values[i]);
    }
  }
}

template <typename Cell>
__device__ __forceinline__ void accumulate_share(const ScatterJob& job, const Cell& cell,
                                                 const Partition& partition, const Share& share) {
  constexpr int kCapacity = geometry::chunk_capacity(sizeof(typename Cell::Value));
  const int cells = partition.tile_cells;
  const auto width = static_cast<uint32_t>(job.width);
  const auto locate = [&](uint32_t c) {
    const uint32_t output = (c / kWarp * partition.tiles + share.tile) * kWarp + c % kWarp;
    const uint32_t key = width == 1 ? output : output / width;
    return Output{key < job.index.keys() ? int64_t{key} : -1, output - key * width};
  };
  // Few segments are shared by all warps. Otherwise neighbouring chunks go to different
  // warps, so that all have work.
  const bool shared = partition.chunks <= kWarp * share.parts;
  const int lane = threadIdx.x % kWarp;
  const int turn = shared ? lane : lane * (kTableThreads / kWarp) + threadIdx.x / kWarp;
  const auto segment_of = [&](int chunk) {
    return bit_cast<Segment>(chunk < partition.chunks
                                 ? partition.segments[int64_t{chunk} * partition.tiles + share.tile]
                                 : 0U);
  };

  Table<Cell> table(job, cell, cells + kWarp);
  Segment next = segment_of(share.part + turn * share.parts);
  const auto old_values = table.fetch_old_values(share.parts == 1 ? cells : 0, locate);
  const uint32_t hot_cell = share.parts > 1 ? find_hot_cell(partition, share, kCapacity) : ~0U;
  table.clear();
  __syncthreads();
  const int stride = (shared ? kWarp : kTableThreads) * share.parts;
  for (int first = share.part; first < partition.chunks; first += stride) {
    const int chunk = first + turn * share.parts;
    const Segment segment = next;
    next = segment_of(chunk + stride);
    deposit_segments(table, partition, static_cast<uint32_t>(chunk) * kCapacity + segment.begin,
                     segment.count, shared, hot_cell);
  }
  table.close(false);

  if (share.parts == 1) return table.write_results(cells, locate, old_values);
  int64_t* totals = partition.pool + int64_t{share.pool_slot} * table.planes() * cells;
  table.merge_into(totals, cells, cells, 1, 0, [](int c) { return c; });
  table.merge_into(totals + hot_cell, cells, 1, kWarp, 1, [&](int) { return cells; });
  if (is_last_to_arrive(partition.arrivals + share.pool_slot, share.parts)) {
    table.write_totals(totals, cells, locate);
  }
}

// A block takes its turn of the heavy tiles' parts, and then its own tile unless that is heavy.
template <typename Cell>
__global__ __launch_bounds__(kTableThreads,
                             1) void accumulate_tiles(const __grid_constant__ ScatterJob job,
                                                      Cell cell, Partition partition) {
  const int flags = threadIdx.x < partition.chunk_blocks ? partition.flags[threadIdx.x] : 0;
  if (__syncthreads_or((flags & kBadIndex) != 0 || job.failed_earlier()))
    return abandon(job, blockIdx.x, gridDim.x);
  const bool any_heavy = __syncthreads_or(flags & kMayBeHeavy);
  int load = 0;
  if (any_heavy && threadIdx.x < partition.tiles) {
#pragma unroll 32
    for (int block = 0; block < partition.chunk_blocks; ++block)
      load += partition.loads[block * partition.tiles + threadIdx.x];
  }
  const int parts = load > partition.heavy_elements
                        ? lesser(load / partition.part_elements, partition.max_parts)
                        : 0;

  for (int number = blockIdx.x;; number += gridDim.x) {
    Share share = any_heavy ? find_part(parts, number) : Share{};
    const bool is_own = share.parts == 0;
    if (is_own) {
      if (blockIdx.x >= partition.tiles || __syncthreads_or(threadIdx.x == blockIdx.x && parts > 0))
        return;
      share = {static_cast<int>(blockIdx.x), 0, 1, 0};
    }
    accumulate_share(job, cell, partition, share);
    if (is_own) return;
    __syncthreads();
  }
}

}  // namespace

void run(const ScatterJob& job, const PartitionPlan& plan, Scratch scratch,
         const Context& context) {
  const Partition partition{plan,
                            static_cast<uint32_t>(ceil_div(int64_t{1} << 32, plan.tiles)),
                            scratch.at<uint4>(0),
                            scratch.at<int32_t>(plan.loads_at),
                            scratch.at<int32_t>(plan.arrivals_at),
                            scratch.at<int64_t>(plan.pool_at),
                            scratch.at<int32_t>(plan.flags_at),
                            scratch.at<uint32_t>(plan.segments_at),
                            scratch.at<void>(plan.values_at),
                            scratch.at<uint16_t>(plan.cells_at)};
  visit_bits(job.dtype, [&]<typename Bits>(Bits) {
    launch<sort_chunks<Bits>>(
        context, {dim3(plan.chunk_blocks), kChunkThreads, sizeof(Chunk<Bits>)}, job, partition);
  });
  const Grid grid{dim3(plan.blocks), kTableThreads, size_t(plan.shared_bytes)};
  visit_cell(job, [&]<typename Cell>(Cell cell) {
    launch<accumulate_tiles<Cell>>(context, grid, job, cell, partition);
  });
}

}  // namespace torchops::cuda
