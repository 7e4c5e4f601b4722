// Groups the updates with an unstable counting sort, in one cooperative launch, then gathers.
// For a target with far more keys than updates a hash table elects one update of each key to
// stand for its group, so that time and scratch follow the updates.
//
// Chosen for wide rows or a huge target, up to kCountedMaxUpdates.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "cuda/gather.cuh"

namespace torchops::cuda {
namespace {

using geometry::kCountThreads;

// The key of a bad index, and of an update past the end.
constexpr int64_t kNoKey = -1;

struct alignas(8) Rank {
  int32_t group;  // -1 for a bad index
  int32_t place;  // within the group
};

struct Counters {
  uint32_t* hash;  // 0, or an update + 1 below some bits of its key's hash
  uint32_t hash_entries;
  void* keys;  // of each update, if sparse
  bool wide_keys;
  int32_t* begin;
  int32_t* end;  // first the counts
  Rank* ranks;
  int32_t* order;
  int64_t prefetched_bytes;
};

// The update that stands for `key`, which may become `update`.
__device__ __forceinline__ int elect(const Counters& counters, int updates, int update,
                                     int64_t key) {
  // Two rounds of multiplication, so that keys in arithmetic progression do not cluster.
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  uint64_t hash = key * kGolden;
  hash = (hash ^ (hash >> 32)) * kGolden;
  const uint32_t mark_bits = ~0U << bit_width(updates);
  const uint32_t mark = static_cast<uint32_t>(hash) & mark_bits;
  // The first probes jump, which keeps chains short. The rest step, so they reach every entry.
  constexpr int kJumps = 32;
  uint32_t entry = 0;
  for (int probe = 0;; ++probe, hash = hash * kGolden + 1) {
    entry = probe < kJumps ? __umulhi(hash >> 32, counters.hash_entries)
                           : (entry + 1) % counters.hash_entries;
    const uint32_t found = atomicCAS(counters.hash + entry, 0, mark | (update + 1));
    if (found == 0) return update;
    const int other = static_cast<int>(found & ~mark_bits) - 1;
    if ((found & mark_bits) == mark && IntArray{counters.keys, counters.wide_keys}[other] == key)
      return other;
  }
}

// Neighbouring lanes with one key share an atomic, which keeps sorted and constant indices cheap.
template <int kBatch>
__device__ __forceinline__ void count_keys(const Gather& gather, const Counters& counters,
                                           const Batch& batch, const int64_t (&keys)[kBatch]) {
  const int lane = threadIdx.x % kWarp;
  int heads[kBatch];
  Rank ranks[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const bool differs = __shfl_up_sync(kAllLanes, keys[i], 1) != keys[i];
    const uint64_t starts = __ballot_sync(kAllLanes, differs) | 1 | uint64_t{1} << kWarp;
    heads[i] = bit_width(starts & ((uint64_t{2} << lane) - 1)) - 1;
    ranks[i] = {-1, 0};
    if (lane != heads[i] || keys[i] == kNoKey) continue;
    ranks[i].group = gather.sparse
                         ? elect(counters, gather.groups, batch.first + i * batch.step, keys[i])
                         : static_cast<int>(keys[i]);
    ranks[i].place = atomicAdd(counters.end + ranks[i].group, __ffsll(starts >> (lane + 1)));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int2 rank{__shfl_sync(kAllLanes, ranks[i].group, heads[i]),
                    __shfl_sync(kAllLanes, ranks[i].place, heads[i]) + lane - heads[i]};
    // Streamed, to leave the cache to the counters and the order, which are hit at random.
    if (batch.has(i))
      __stcs(reinterpret_cast<int2*>(counters.ranks) + batch.first + i * batch.step, rank);
  }
}

template <int kBatch>
__device__ __forceinline__ void place_updates(const Counters& counters, const Batch& batch) {
  Rank ranks[kBatch];
  int begins[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    ranks[i] = bit_cast<Rank>(
        __ldcs(reinterpret_cast<const int2*>(counters.ranks) + batch.first + batch.distance(i)));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) begins[i] = counters.begin[greater(ranks[i].group, 0)];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (batch.has(i) && ranks[i].group >= 0)
      counters.order[begins[i] + ranks[i].place] = batch.first + i * batch.step;
  }
}

// The groups may lie in any order, so each block claims room for its own without a global scan.
template <int kBatch>
__device__ __forceinline__ void claim_room(const Gather& gather, const Counters& counters,
                                           int first_group) {
  using Scan = cub::BlockScan<int, kCountThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  auto claim = [&](int count) {
    return threadIdx.x == 0 ? atomicAdd(&gather.header->placed, count) : 0;
  };
  int counts[kBatch];
  int begins[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i)
    counts[i] = first_group + i < gather.groups ? counters.end[first_group + i] : 0;
  Scan(scan_storage).ExclusiveSum(counts, begins, claim);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (first_group + i >= gather.groups) continue;
    counters.begin[first_group + i] = begins[i];
    counters.end[first_group + i] = begins[i] + counts[i];
    gather.enlist_if_long(first_group + i, counts[i]);
  }
  __syncthreads();
}

__device__ __forceinline__ void wait_for_grid() {
  if (gridDim.x == 1) {
    __syncthreads();
  } else {
    cooperative_groups::this_grid().sync();
  }
}

// A thread has kBatch updates, or groups, in flight.
template <int kBatch>
__global__ __launch_bounds__(kCountThreads,
                             1) void count_and_place(const __grid_constant__ ScatterJob job,
                                                     Gather gather, Counters counters) {
  const int thread = blockIdx.x * kCountThreads + threadIdx.x;
  const int threads = gridDim.x * kCountThreads;
  const int block_first = blockIdx.x * kCountThreads * kBatch;
  const int updates = static_cast<int>(job.index.updates());
  const int groups = static_cast<int>(gather.groups);
  const auto batch_at = [&](int first) {
    return Batch(first + threadIdx.x, kCountThreads, updates);
  };
  int64_t keys[kBatch];
  bool bad = false;
  const auto read_keys = [&](const Batch& batch) {
    const bool good = batch.has(0) && job.reader.read(batch, keys);
    bad |= batch.has(0) && !good;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) keys[i] = good && batch.has(i) ? keys[i] : kNoKey;
  };

  auto* cleared = reinterpret_cast<int32_t*>(gather.header);
  for (int i = thread; i < gather.cleared_bytes / sizeof(int32_t); i += threads) cleared[i] = 0;
  for (int group = thread; group < groups; group += threads) counters.end[group] = 0;
  for (int entry = thread; entry < counters.hash_entries; entry += threads)
    counters.hash[entry] = 0;
  for (int first = block_first; gather.sparse && first < updates; first += threads * kBatch) {
    const Batch batch = batch_at(first);
    read_keys(batch);
#pragma unroll
    for (int i = 0; i < kBatch && batch.has(i); ++i) {
      if (counters.wide_keys) {
        static_cast<int64_t*>(counters.keys)[batch.first + i * batch.step] = keys[i];
      } else {
        static_cast<int32_t*>(counters.keys)[batch.first + i * batch.step] =
            static_cast<int32_t>(keys[i]);
      }
    }
  }
  read_keys(batch_at(block_first));
  wait_for_grid();

  // The steps below wait on the cache and leave memory idle.
  constexpr int kSectorBytes = 32;
  for (int64_t byte = thread * kSectorBytes; byte < counters.prefetched_bytes;
       byte += threads * kSectorBytes) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(static_cast<const char*>(job.src.data) + byte));
  }

  for (int first = block_first; first < updates; first += threads * kBatch) {
    count_keys(gather, counters, batch_at(first), keys);
    read_keys(batch_at(first + threads * kBatch));
  }
  if (bad) atomicOr(&gather.header->fault, 1);
  wait_for_grid();

  for (int first = block_first; first < groups; first += threads * kBatch) {
    claim_room<kBatch>(gather, counters, first + threadIdx.x * kBatch);
  }
  wait_for_grid();

  for (int first = block_first; batch_at(first).has(0); first += threads * kBatch) {
    place_updates<kBatch>(counters, batch_at(first));
  }
}

}  // namespace

void run(const ScatterJob& job, const CountedPlan& plan, Scratch scratch, const Context& context) {
  Counters counters{scratch.at<uint32_t>(plan.hash_at),
                    static_cast<uint32_t>(plan.hash_entries),
                    scratch.at<void>(plan.keys_at),
                    needs_wide_groups(job.index),
                    scratch.at<int32_t>(plan.begin_at),
                    scratch.at<int32_t>(plan.end_at),
                    scratch.at<Rank>(plan.ranks_at),
                    scratch.at<int32_t>(plan.order_at),
                    plan.prefetched_bytes};
  Gather gather(job, plan.gather, scratch);
  gather.list = {{gather.sparse ? counters.keys : nullptr, counters.wide_keys},
                 {counters.begin, false},
                 {counters.end, false},
                 {counters.order, false}};
  if (plan.blocks == 1) {
    launch<count_and_place<1>>(context, {1, kCountThreads}, job, gather, counters);
  } else {
    constexpr int kLongBatch = 8;
    const bool is_long =
        job.index.updates() > int64_t{plan.blocks} * kCountThreads * kLongBatch / 2;
    void* arguments[] = {const_cast<ScatterJob*>(&job), &gather, &counters};
    check(cudaLaunchCooperativeKernel(is_long ? count_and_place<kLongBatch> : count_and_place<1>,
                                      plan.blocks, kCountThreads, arguments, 0, context.stream));
  }
  gather_groups(job, gather, context);
}

}  // namespace torchops::cuda
