// Groups the updates with an unstable counting sort, in one cooperative launch, then reduces each
// group. For a target with far more keys than updates a hash table elects one update of each key to
// stand for its group, so that time and scratch follow the updates. Few keys are first counted by
// each block in shared memory.
//
// Chosen up to kCountedMaxUpdates, for wide rows or where most slots get nothing.
// Needs a few words of scratch for each update and group, and all its blocks resident at once.
#include <cub/block/block_scan.cuh>

#include "cuda/common/staged_launch.cuh"
#include "cuda/group/count_in_block.cuh"
#include "cuda/scatter/hash.cuh"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {
namespace {

// The key of a bad index, and of an update past the end.
constexpr int64_t kNoKey = -1;

constexpr int32_t kUnclaimed = -1;

struct alignas(8) Rank {
  int32_t group;  // -1 for a bad index
  int32_t place;  // within the group
};

struct Counters {
  uint32_t* hash;  // 0, or an update + 1 in the low bits and part of its key's hash above
  uint32_t hash_entries;
  void* keys;  // of each update, if sparse
  bool wide_keys;
  int32_t* begin;  // kUnclaimed until the group has its room
  int32_t* end;    // the group's count until then
  Rank* ranks;
  int32_t* order;
  bool local;
};

// If counters.local: the block's count of each key, and later its first place within that group.
__device__ __forceinline__ int32_t* local_counts() {
  extern __shared__ int32_t counts[];
  return counts;
}

// Returns the update that represents `key`: the first to ask, which may be `update` itself.
__device__ __forceinline__ int elect(const Counters& counters, int updates, int update,
                                     int64_t key) {
  // Two rounds of multiplication, so that keys in arithmetic progression do not cluster.
  uint64_t hash = key * kGolden64;
  hash = (hash ^ (hash >> 32)) * kGolden64;
  const uint32_t mark_bits = ~0U << bit_width(updates);
  const uint32_t mark = static_cast<uint32_t>(hash) & mark_bits;
  // The first probes jump, which keeps chains short. The rest step, so they reach every entry.
  constexpr int kJumps = 32;
  uint32_t entry = 0;
  for (int probe = 0;; ++probe, hash = hash * kGolden64 + 1) {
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
__device__ __forceinline__ void count_keys(const Segments& segments, const Counters& counters,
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
    ranks[i].group = segments.sparse
                         ? elect(counters, segments.groups, batch.first + i * batch.step, keys[i])
                         : static_cast<int>(keys[i]);
    const int run = __ffsll(starts >> (lane + 1));
    ranks[i].place = counters.local ? atomicAdd(local_counts() + ranks[i].group, run)
                                    : atomicAdd(counters.end + ranks[i].group, run);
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

template <int kThreads>
__device__ __forceinline__ void publish_local_counts(const Counters& counters, int groups) {
  constexpr int kInFlight = 8;
  __syncthreads();
  for (int first = threadIdx.x; first < groups; first += kInFlight * kThreads) {
    int places[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = first + i * kThreads;
      const int count = group < groups ? local_counts()[group] : 0;
      places[i] = count > 0 ? atomicAdd(counters.end + group, count) : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < groups) local_counts()[first + i * kThreads] = places[i];
    }
  }
}

template <int kBatch>
__device__ __forceinline__ void place_updates(const Counters& counters, const Batch& batch) {
  const auto begin_of = [&](int group) -> int {
    return *static_cast<volatile int32_t*>(counters.begin + group);
  };
  Rank ranks[kBatch];
  int begins[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    ranks[i] = bit_cast<Rank>(
        __ldcs(reinterpret_cast<const int2*>(counters.ranks) + batch.first + batch.distance(i)));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) begins[i] = begin_of(greater(ranks[i].group, 0));
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (!batch.has(i) || ranks[i].group < 0) continue;
    // Every block claims before it places, so this ends, and sooner than a barrier would.
    while (begins[i] == kUnclaimed) begins[i] = begin_of(ranks[i].group);
    if (counters.local) begins[i] += local_counts()[ranks[i].group];
    counters.order[begins[i] + ranks[i].place] = batch.first + i * batch.step;
  }
}

// The groups may lie in any order, so each block claims room for its own without a global scan.
template <int kThreads, int kBatch>
__device__ __forceinline__ void claim_room(const Segments& segments, const Counters& counters,
                                           int first_group) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  auto claim = [&](int count) {
    return threadIdx.x == 0 ? static_cast<int>(atomicAdd(&segments.header->claimed.places, count))
                            : 0;
  };
  int counts[kBatch];
  int begins[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i)
    counts[i] = first_group + i < segments.groups ? counters.end[first_group + i] : 0;
  Scan(scan_storage).ExclusiveSum(counts, begins, claim);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (first_group + i >= segments.groups) continue;
    *static_cast<volatile int32_t*>(counters.begin + first_group + i) = begins[i];
    counters.end[first_group + i] = begins[i] + counts[i];
    segments.enlist_if_long(first_group + i, counts[i]);
  }
  __syncthreads();
}

// A thread has kBatch updates, or groups, in flight.
template <int kThreads, int kBatch>
__global__ __launch_bounds__(kThreads,
                             1) void count_and_place(const __grid_constant__ ScatterJob job,
                                                     Segments segments, Counters counters) {
  let_next_kernel_start();
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int threads = gridDim.x * kThreads;
  const int block_first = blockIdx.x * kThreads * kBatch;
  const int updates = static_cast<int>(job.index.updates());
  const int groups = static_cast<int>(segments.groups);
  const auto batch_at = [&](int first) { return Batch(first + threadIdx.x, kThreads, updates); };
  int64_t keys[kBatch];
  bool bad = job.finds_bad_source();
  const auto read_keys = [&](const Batch& batch) {
    const bool good = batch.has(0) && job.reader.read(batch, keys);
    bad |= batch.has(0) && !good;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) keys[i] = good && batch.has(i) ? keys[i] : kNoKey;
  };

  segments.clear_header(thread, threads);
  for (int group = thread; group < groups; group += threads) {
    counters.begin[group] = kUnclaimed;
    counters.end[group] = 0;
  }
  for (int group = threadIdx.x; counters.local && group < groups; group += kThreads) {
    local_counts()[group] = 0;
  }
  for (int entry = thread; entry < counters.hash_entries; entry += threads)
    counters.hash[entry] = 0;
  for (int first = block_first; segments.sparse && first < updates; first += threads * kBatch) {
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

  for (int first = block_first; first < updates; first += threads * kBatch) {
    count_keys(segments, counters, batch_at(first), keys);
    read_keys(batch_at(first + threads * kBatch));
  }
  if (counters.local) publish_local_counts<kThreads>(counters, groups);
  if (bad) atomicOr(&segments.header->fault, 1);
  wait_for_grid();

  for (int first = block_first; first < groups; first += threads * kBatch) {
    claim_room<kThreads, kBatch>(segments, counters, first + threadIdx.x * kBatch);
  }

  for (int first = block_first; batch_at(first).has(0); first += threads * kBatch) {
    place_updates<kBatch>(counters, batch_at(first));
  }
}

}  // namespace

void run(const ScatterJob& job, const CountedPlan& plan, Scratch scratch, const Context& context) {
  Counters counters{scratch.at<uint32_t>(plan.order_at),
                    static_cast<uint32_t>(plan.hash_entries),
                    scratch.at<void>(plan.keys_at),
                    needs_wide_groups(job.index),
                    scratch.at<int32_t>(plan.begin_at),
                    scratch.at<int32_t>(plan.end_at),
                    scratch.at<Rank>(plan.segments.partials_at),
                    scratch.at<int32_t>(plan.order_at),
                    plan.counts_locally};
  Segments segments(job, plan.segments, scratch);
  segments.list = {{segments.sparse ? counters.keys : nullptr, counters.wide_keys},
                   {counters.begin, false},
                   {counters.end, false},
                   {counters.order, false}};
  keep_unlisted_keys(job, segments, context);
  segments.starts_early = true;
  using geometry::kCountBatch, geometry::kCountThreads, geometry::kFewCountThreads;
  const Grid grid{dim3(plan.blocks), dim3(plan.threads), size_t(plan.shared_bytes)};
  if (plan.block_entries > 0) {
    count_in_block(job, segments, plan, scratch, context);
  } else if (plan.threads == kFewCountThreads) {
    launch_together<count_and_place<kFewCountThreads, 1>>(context, grid, job, segments, counters);
  } else if (job.index.updates() > int64_t{plan.blocks} * kCountThreads * kCountBatch / 2) {
    launch_together<count_and_place<kCountThreads, kCountBatch>>(context, grid, job, segments,
                                                                 counters);
  } else {
    launch_together<count_and_place<kCountThreads, 1>>(context, grid, job, segments, counters);
  }
  reduce_segments(job, segments, context);
}

}  // namespace torchops::cuda
