// Groups the updates with an unstable counting sort, in one cooperative launch, then gathers.
// For a target with far more keys than updates the counters sit in a hash table, so that time and
// scratch follow the updates.
//
// Chosen for wide rows or a huge target, up to kCountedMaxUpdates.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "cuda/gather.cuh"

namespace torchops::cuda {
namespace {

using geometry::kCountThreads;

// The key of a free entry of the hash table, of a bad index, and of an update past the end.
constexpr int64_t kNoKey = -1;

struct alignas(8) Rank {
  int32_t group;  // -1 for a bad index
  int32_t place;  // within the group
};

struct Counters {
  unsigned long long* keys;
  int32_t* begin;
  int32_t* end;  // first the counts
  Rank* ranks;
  int32_t* order;
};

__device__ __forceinline__ int find_or_insert(const Counters& counters, uint32_t entries,
                                              int64_t key) {
  // Two rounds of multiplication, so that keys in arithmetic progression do not cluster.
  uint64_t hash = key * 0x9e3779b97f4a7c15;
  hash = (hash ^ (hash >> 32)) * 0x9e3779b97f4a7c15;
  for (uint32_t entry = __umulhi(hash >> 32, entries);;
       entry = entry + 1 == entries ? 0 : entry + 1) {
    const int64_t found = atomicCAS(counters.keys + entry, static_cast<uint64_t>(kNoKey), key);
    if (found == kNoKey || found == key) return static_cast<int>(entry);
  }
}

// Neighbouring lanes with one key share an atomic, which keeps sorted and constant indices cheap.
__device__ __forceinline__ Rank count_key(const Gather& gather, const Counters& counters,
                                          int64_t key) {
  const int lane = threadIdx.x % kWarp;
  const bool differs = __shfl_up_sync(kAllLanes, key, 1) != key;
  const uint64_t heads = __ballot_sync(kAllLanes, differs) | 1 | uint64_t{1} << kWarp;
  const int head = bit_width(heads & ((uint64_t{2} << lane) - 1)) - 1;
  Rank rank{-1, 0};
  if (lane == head && key != kNoKey) {
    rank.group =
        gather.sparse ? find_or_insert(counters, gather.groups, key) : static_cast<int>(key);
    rank.place = atomicAdd(counters.end + rank.group, __ffsll(heads >> (lane + 1)));
  }
  return {__shfl_sync(kAllLanes, rank.group, head),
          __shfl_sync(kAllLanes, rank.place, head) + lane - head};
}

__device__ __forceinline__ void wait_for_grid() {
  if (gridDim.x == 1) {
    __syncthreads();
  } else {
    cooperative_groups::this_grid().sync();
  }
}

__global__ __launch_bounds__(kCountThreads) void count_and_place(
    const __grid_constant__ ScatterJob job, Gather gather, Counters counters) {
  const int block_first = blockIdx.x * kCountThreads;
  const int thread = block_first + threadIdx.x;
  const int threads = gridDim.x * kCountThreads;
  const int updates = static_cast<int>(job.index.updates());
  const int groups = static_cast<int>(gather.groups);

  auto* cleared = reinterpret_cast<int32_t*>(gather.header);
  for (int i = thread; i < gather.cleared_bytes / sizeof(int32_t); i += threads) cleared[i] = 0;
  for (int group = thread; group < groups; group += threads) {
    counters.end[group] = 0;
    if (gather.sparse) counters.keys[group] = static_cast<uint64_t>(kNoKey);
  }
  bool bad = false;
  const auto key_of = [&](int update) {
    int64_t key[1] = {kNoKey};
    if (update < updates) job.reader.read_each({update}, key);
    bad |= update < updates && key[0] == kNoKey;
    return key[0];
  };
  int64_t key = key_of(thread);
  wait_for_grid();

  for (int update = thread; update - static_cast<int>(threadIdx.x) < updates; update += threads) {
    const Rank rank = count_key(gather, counters, key);
    key = key_of(update + threads);
    if (update < updates) counters.ranks[update] = rank;
  }
  if (bad) atomicOr(&gather.header->fault, 1);
  wait_for_grid();

  // The groups may lie in any order, so each block claims room for its own without a global scan.
  using Scan = cub::BlockScan<int, kCountThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  const auto claim = [&](int count) {
    return threadIdx.x == 0 ? atomicAdd(&gather.header->placed, count) : 0;
  };
  for (int first = block_first; first < groups; first += threads) {
    const int group = first + threadIdx.x;
    const int count = group < groups ? counters.end[group] : 0;
    int begin;
    Scan(scan_storage).ExclusiveSum(count, begin, claim);
    if (group < groups) {
      counters.begin[group] = begin;
      counters.end[group] = begin + count;
      gather.enlist_if_long(group, count);
    }
    __syncthreads();
  }
  wait_for_grid();

#pragma unroll 4
  for (int update = thread; update < updates; update += threads) {
    const Rank rank = counters.ranks[update];
    if (rank.group >= 0) counters.order[counters.begin[rank.group] + rank.place] = update;
  }
}

}  // namespace

void run(const ScatterJob& job, const CountedPlan& plan, Scratch scratch, const Context& context) {
  Counters counters{scratch.at<unsigned long long>(plan.keys_at),
                    scratch.at<int32_t>(plan.begin_at), scratch.at<int32_t>(plan.end_at),
                    scratch.at<Rank>(plan.ranks_at), scratch.at<int32_t>(plan.order_at)};
  Gather gather(job, plan.gather, scratch);
  gather.list = {{gather.sparse ? counters.keys : nullptr, true},
                 {counters.begin, false},
                 {counters.end, false},
                 {counters.order, false}};
  if (plan.blocks == 1) {
    launch<count_and_place>(context, {1, kCountThreads}, job, gather, counters);
  } else {
    void* arguments[] = {const_cast<ScatterJob*>(&job), &gather, &counters};
    check(cudaLaunchCooperativeKernel(count_and_place, plan.blocks, kCountThreads, arguments, 0,
                                      context.stream));
  }
  gather_groups(job, gather, context);
}

}  // namespace torchops::cuda
