// The elements are sorted into chunks (chunks.cuh), and a block accumulates one
// tile at a time in its table. The parts of a heavy tile merge in a pool of totals.
//
// Chosen when rows are narrow, the outputs fill at most kMaxTiles tiles, and most get updates.
// Needs scratch for a copy of each element with its cell number, and for the pool.
#include "cuda/common/staged_launch.cuh"
#include "cuda/scatter/chunks.cuh"
#include "cuda/scatter/partition_plan.h"
#include "cuda/scatter/shared_table.cuh"

namespace torchops::cuda {
namespace {

using geometry::kTableThreads;

struct Partition {
  Chunks chunks;
  Merging* mergings;  // one for each slot of the pool
  int64_t* pool;
};

// A heavy tile mostly has one busy cell, for which lanes would queue. This guesses it from the
// share's first span; each lane then adds its updates to a spare cell of its own.
__device__ __forceinline__ uint32_t find_hot_cell(const Chunks& chunks, const Share& share,
                                                  int capacity) {
  const Slice span = chunks.slice(share.part, share.tile);
  if (span.count == 0) return 0;
  const int sampled = span.begin + threadIdx.x % kWarp * span.count / kWarp;
  const uint32_t cell = chunks.cells[share.part * capacity + sampled];
  uint32_t best = __popc(__match_any_sync(kAllLanes, cell)) << 16 | cell;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    best = greater(best, __shfl_xor_sync(kAllLanes, best, distance));
  }
  return best & 0xffff;
}

__device__ __forceinline__ Output locate_cell(const ScatterJob& job, const Chunks& chunks, int tile,
                                              uint32_t cell) {
  const auto width = static_cast<uint32_t>(job.width);
  const uint32_t output = chunks.output(tile, cell);
  const uint32_t key = width == 1 ? output : output / width;
  return {key < job.index.keys() ? int64_t{key} : -1, output - key * width};
}

template <typename Value>
__device__ __noinline__ void keep_tile(const ScatterJob& job, const Chunks& chunks, int tile) {
  if (job.self.data == job.out.data) return;
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x; first < chunks.tile_cells; first += kInFlight * kTableThreads) {
    Output outputs[kInFlight];
    Value values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // A cell past the tile's end has no key either.
      outputs[i] = locate_cell(job, chunks, tile, first + i * kTableThreads);
      if (outputs[i].key >= 0) values[i] = job.old_value<Value>(outputs[i].key, outputs[i].column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (outputs[i].key >= 0) *job.out.at<Value>(outputs[i].key, outputs[i].column) = values[i];
    }
  }
}

// Not inlined, since what the compiler would hoist from it costs the common tile its registers.
template <typename Cell>
__device__ __noinline__ void finish_heavy_share(const ScatterJob& job, Cell cell,
                                                const Partition& partition, Share share,
                                                uint32_t hot_cell) {
  const int cells = partition.chunks.tile_cells;
  const Table<Cell> table(job, cell, cells + kWarp);
  const auto locate = [&](uint32_t c) { return locate_cell(job, partition.chunks, share.tile, c); };
  const auto spare_cells = [&](int) { return cells; };
  if (share.parts > 1) {
    int64_t* totals = partition.pool + int64_t{share.pool_slot} * table.planes() * cells;
    table.merge_into(totals, cells, cells, 1, 0, [](int c) { return c; });
    table.merge_into(totals + hot_cell, cells, 1, kWarp, 1, spare_cells);
    Merging& merging = partition.mergings[share.pool_slot];
    if (table.is_last_to_merge(merging, share.parts))
      table.write_totals(totals, cells, locate, merging.used);
    return;
  }
  // The hot cell's own words are zeros, so its result comes from its spare cells alone.
  __shared__ int64_t hot_totals[Cell::kWords + 1];
  if (threadIdx.x < table.planes()) hot_totals[threadIdx.x] = 0;
  __syncthreads();
  table.merge_into(hot_totals, 1, 1, kWarp, 1, spare_cells);
  const auto locate_other = [&](uint32_t c) { return c == hot_cell ? Output{-1, 0} : locate(c); };
  table.write_results(cells, locate_other, table.fetch_old_values(cells, locate_other));
  __syncthreads();
  table.write_totals(hot_totals, 1, [&](int) { return locate(hot_cell); }, table.used());
}

template <typename Cell>
__device__ __forceinline__ void accumulate_share(const ScatterJob& job, const Cell& cell,
                                                 const Partition& partition, const Share& share,
                                                 bool is_heavy) {
  using Value = typename Cell::Value;
  const Chunks& chunks = partition.chunks;
  const int cells = chunks.tile_cells;
  const auto locate = [&](uint32_t c) { return locate_cell(job, chunks, share.tile, c); };

  Table<Cell> table(job, cell, cells + kWarp);
  ShareReader<Value> reader(chunks, share);
  const auto old_values = table.fetch_old_values(is_heavy ? 0 : cells, locate);
  const uint32_t hot_cell = is_heavy ? find_hot_cell(chunks, share, reader.kCapacity) : ~0U;
  table.clear();
  __syncthreads();
  reader.read([&](bool active, uint32_t c, Value value, uint32_t) {
    if (active) table.deposit(c == hot_cell ? cells + threadIdx.x % kWarp : c, value);
  });
  table.close(false);

  if (is_heavy) return finish_heavy_share(job, cell, partition, share, hot_cell);
  table.write_results(cells, locate, old_values);
}

// The blocks share out the parts of the heavy tiles first, and then the other tiles.
template <typename Cell>
__global__ __launch_bounds__(kTableThreads,
                             1) void accumulate_tiles(const __grid_constant__ ScatterJob job,
                                                      Cell cell,
                                                      const __grid_constant__ Partition partition) {
  wait_for_previous_kernel();
  const Survey survey(partition.chunks);
  if (survey.has_bad_index || job.failed_earlier()) return abandon(job, blockIdx.x, gridDim.x);

  bool has_parts = survey.has_heavy_tiles;
  for (int part = blockIdx.x, tile = -1;; part += gridDim.x) {
    Share share = has_parts ? survey.find_part(part) : Share{};
    if (share.parts == 0) {
      has_parts = false;
      tile = survey.next_light_tile(partition.chunks, tile);
      if (tile >= partition.chunks.tiles) return;
      if (survey.is_known_empty(tile)) {
        keep_tile<typename Cell::Value>(job, partition.chunks, tile);
        continue;
      }
      share = {tile, 0, 1, -1};
    }
    accumulate_share(job, cell, partition, share, has_parts);
    __syncthreads();
  }
}

}  // namespace

void run(const ScatterJob& job, const PartitionPlan& plan, Scratch scratch,
         const Context& context) {
  const Partition partition{Chunks(plan.chunks, scratch), scratch.at<Merging>(plan.mergings_at),
                            scratch.at<int64_t>(plan.pool_at)};
  sort_chunks(job, partition.chunks, scratch, plan.cleared_bytes, context);
  const Grid grid{dim3(plan.blocks), kTableThreads, size_t(plan.shared_bytes)};
  visit_cell(job, [&]<typename Cell>(Cell cell) {
    launch_early<accumulate_tiles<Cell>>(context, grid, job, cell, partition);
  });
}

}  // namespace torchops::cuda
