// Groups the updates with an unstable sort of two passes, then reduces each group. The first sorts
// the keys into chunks (chunks.cuh). In the second, a block counts and places one tile at a time in
// shared memory. Scalar updates travel through the sort themselves, so that the segment reduction
// reads them in sequence.
//
// Chosen for more updates than `counted` takes, if the keys fill at most kMaxTiles tiles.
// Needs scratch for two copies of the updates or their numbers, and all its blocks resident at
// once.
#include <cub/warp/warp_scan.cuh>

#include "cuda/common/staged_launch.cuh"
#include "cuda/group/binned_plan.h"
#include "cuda/scatter/chunks.cuh"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {
namespace {

using geometry::kTableThreads;
using geometry::kWaitingCells;

struct Bins {
  Chunks chunks;
  uint32_t staged;  // places that fit in shared memory beside the cursors
  uint32_t* pool;   // the counts of the heavy tiles
  uint32_t* keys;
  uint32_t* offsets;
  void* placed;  // update numbers, or the updates
};

struct Room {
  uint32_t first, count;
};

// A block's dynamic shared memory, which plan_binned sizes.
struct BinMemory {
  uint16_t waiting[kTableThreads / kWarp][geometry::kWaitingCells];
  uint32_t cursors[];  // one for each cell of a tile, followed by the staged updates
};

__device__ __forceinline__ BinMemory& bin_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<BinMemory*>(memory);
}

// How many of a tile's cells stand for one of the `keys`.
__device__ __forceinline__ int cells_with_keys(const Chunks& chunks, int tile, uint32_t keys) {
  const uint32_t lines = keys / kWarp;
  const int last_tile = lines % chunks.tiles;
  return lines / chunks.tiles * kWarp + (tile < last_tile    ? kWarp
                                         : tile == last_tile ? keys % kWarp
                                                             : 0);
}

// Claims room for a tile's updates and lists its groups. Each count becomes its group's first
// place. Places and groups are claimed in one step, so that a group ends where the next one begins.
__device__ __forceinline__ Room list_groups(const Segments& segments, const Bins& bins, int tile,
                                            uint32_t* counts) {
  using Scan = cub::BlockScan<unsigned long long, kTableThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using WarpScan = cub::WarpScan<uint32_t>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ typename WarpScan::TempStorage warp_storage[kTableThreads / kWarp];
  __shared__ Room room;

  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warp_cells = (bins.chunks.tile_cells + kTableThreads - 1) / kTableThreads * kWarp;
  const int first = warp * warp_cells + lane;
  const int end = lesser((warp + 1) * warp_cells, bins.chunks.tile_cells);
  const int always_listed =
      segments.sparse ? 0 : cells_with_keys(bins.chunks, tile, segments.groups);
  const auto is_listed = [&](int cell) { return counts[cell] > 0 || cell < always_listed; };

  Claimed mine{};
  for (int cell = first; cell < end; cell += kWarp) {
    mine.places += counts[cell];
    mine.groups += is_listed(cell);
  }
  auto claim = [&](unsigned long long total) -> unsigned long long {
    if (threadIdx.x != 0) return 0;
    const unsigned long long before =
        atomicAdd(reinterpret_cast<unsigned long long*>(&segments.header->claimed), total);
    room = {bit_cast<Claimed>(before).places, bit_cast<Claimed>(total).places};
    return before;
  };
  unsigned long long before;
  Scan(scan_storage).ExclusiveSum(bit_cast<unsigned long long>(mine), before, claim);

  // Most cells may be empty, so the others wait in a ring until there is one for each lane.
  auto next = bit_cast<Claimed>(__shfl_sync(kAllLanes, before, 0));
  uint16_t* waiting = bin_memory().waiting[warp];
  uint32_t entered = 0;
  for (uint32_t left = 0, cell = first; cell < end || left < entered; left += kWarp) {
    for (; cell < end && entered - left < kWarp; cell += kWarp) {
      const bool listed = is_listed(cell);
      const uint32_t lanes = __ballot_sync(kAllLanes, listed);
      if (listed) waiting[(entered + __popc(lanes & ((1U << lane) - 1))) % kWaitingCells] = cell;
      entered += __popc(lanes);
    }
    __syncwarp();
    const bool has_group = left + lane < entered;
    const uint32_t my_cell = has_group ? waiting[(left + lane) % kWaitingCells] : 0;
    const uint32_t count = has_group ? counts[my_cell] : 0;
    uint32_t through, total;
    WarpScan(warp_storage[warp]).InclusiveSum(count, through, total);
    if (has_group) {
      const uint32_t group = next.groups + left + lane;
      counts[my_cell] = next.places + through - count;
      bins.keys[group] = bins.chunks.output(tile, my_cell);
      bins.offsets[group + 1] = next.places + through;
      segments.enlist_if_long(group, count);
    }
    next.places += total;
    __syncwarp();
  }
  return room;
}

// For every block of the grid, with or without a part. Turns the part's counts into its cursors.
__device__ __forceinline__ void list_heavy_groups(const Segments& segments, const Bins& bins,
                                                  const Share& share, uint32_t* cursors) {
  const int cells = share.parts == 0 ? 0 : bins.chunks.tile_cells;
  const bool leads = share.parts > 0 && share.part == 0;
  uint32_t* totals = bins.pool + share.pool_slot * cells;
  for (int c = threadIdx.x; leads && c < cells; c += kTableThreads) totals[c] = 0;
  wait_for_grid();
  for (int c = threadIdx.x; c < cells; c += kTableThreads) {
    if (cursors[c] > 0) cursors[c] = atomicAdd(totals + c, cursors[c]);
  }
  wait_for_grid();
  if (leads) list_groups(segments, bins, share.tile, totals);
  wait_for_grid();
  for (int c = threadIdx.x; c < cells; c += kTableThreads) cursors[c] += totals[c];
}

// The chunks hold Value. If Placed is wider, that is an update's number within its chunk.
// There are no more parts than blocks, so a block keeps its counts while it waits for the others.
template <typename Value, typename Placed>
__global__ __launch_bounds__(kTableThreads,
                             1) void bin_tiles(const __grid_constant__ ScatterJob job,
                                               Segments segments, Bins bins) {
  using Reader = ShareReader<Value>;
  const Chunks& chunks = bins.chunks;
  uint32_t* cursors = bin_memory().cursors;
  auto* stage = reinterpret_cast<Placed*>(cursors + chunks.tile_cells);
  auto* placed = static_cast<Placed*>(bins.placed);

  let_next_kernel_start();
  const Survey survey(chunks);
  if (__syncthreads_or(survey.has_bad_index || job.finds_bad_source()) && threadIdx.x == 0) {
    atomicOr(&segments.header->fault, 1);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) bins.offsets[0] = 0;
  if (survey.has_bad_index) return;

  bool takes_part = survey.has_heavy_tiles;
  for (int tile = -1;; takes_part = false) {
    if (!takes_part) tile = survey.next_light_tile(chunks, tile);
    if (tile >= chunks.tiles) return;
    const Share share = takes_part ? survey.find_part(blockIdx.x) : Share{tile, 0, 1, -1};

    Reader counting(chunks, share);
    for (int i = threadIdx.x; i < chunks.tile_cells / 4; i += kTableThreads) {
      reinterpret_cast<uint4*>(cursors)[i] = {};
    }
    __syncthreads();
    counting.read([&](bool active, uint32_t cell, Value, uint32_t) {
      if (active) atomicAdd(cursors + cell, 1);
    });
    __syncthreads();

    Reader placing(chunks, share);
    Room staged{};
    if (takes_part) {
      list_heavy_groups(segments, bins, share, cursors);
    } else {
      staged = list_groups(segments, bins, tile, cursors);
      staged.count = lesser(staged.count, bins.staged);
    }
    __syncthreads();
    placing.read([&](bool active, uint32_t cell, Value value, uint32_t at) {
      const uint32_t place = take_place(cursors, cell, active);
      if (!active) return;
      Placed payload = value;
      if constexpr (sizeof(Placed) > sizeof(Value)) payload += at - at % Reader::kCapacity;
      if (place - staged.first < staged.count) {
        stage[place - staged.first] = payload;
      } else {
        placed[place] = payload;
      }
    });
    __syncthreads();
    for (int i = threadIdx.x; i < staged.count; i += kTableThreads) {
      placed[staged.first + i] = stage[i];
    }
  }
}

}  // namespace

void run(const ScatterJob& job, const BinnedPlan& plan, Scratch scratch, const Context& context) {
  const Bins bins{Chunks(plan.chunks, scratch),          static_cast<uint32_t>(plan.staged),
                  scratch.at<uint32_t>(plan.pool_at),    scratch.at<uint32_t>(plan.keys_at),
                  scratch.at<uint32_t>(plan.offsets_at), scratch.at<void>(plan.placed_at)};
  const bool places_numbers = plan.chunks.holds_numbers;
  Segments segments(job, plan.segments, scratch);
  segments.list =
      GroupList::of_offsets({bins.offsets, false}, {places_numbers ? bins.placed : nullptr, false});
  segments.list.keys = {bins.keys, false};
  segments.claims_groups = true;

  keep_unlisted_keys(job, segments, context);
  sort_chunks(job, bins.chunks, scratch, segments.cleared_bytes, context);
  const Grid grid{dim3(plan.blocks), kTableThreads, size_t(plan.shared_bytes)};
  if (places_numbers) {
    launch_together<bin_tiles<uint16_t, uint32_t>>(context, grid, job, segments, bins);
    return reduce_segments(job, segments, context);
  }
  visit_bits(job.dtype, [&]<typename Bits>(Bits) {
    launch_together<bin_tiles<Bits, Bits>>(context, grid, job, segments, bins);
  });
  ScatterJob in_sequence = job;
  in_sequence.src = {bins.placed, 1, 1};
  reduce_segments(in_sequence, segments, context);
}

}  // namespace torchops::cuda
