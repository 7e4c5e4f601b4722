// A few thousand updates are grouped by one block, in shared memory. Spread over several, they
// would spend most of their time waiting for global counters and for each other.
#include "cuda/group/count_in_block.cuh"

#include <cub/warp/warp_scan.cuh>

#include "cuda/common/staged_launch.cuh"
#include "cuda/scatter/hash.cuh"

namespace torchops::cuda {
namespace {

using geometry::kCountBatch;
using geometry::kCountThreads;

struct BlockCounters {
  uint32_t entries;
  int32_t *keys, *begin, *end, *order;
};

// The entry of a hash table that holds `key` + 1. The table is never more than half full.
__device__ __forceinline__ uint32_t find_entry(uint32_t* table, uint32_t entries, uint32_t key) {
  // Two rounds of multiplication, so that keys in arithmetic progression do not cluster.
  const uint32_t hash = key * kGolden32;
  for (uint32_t entry = __umulhi((hash ^ (hash >> 16)) * kGolden32, entries);;) {
    const uint32_t found = atomicCAS(table + entry, 0, key + 1);
    if (found == 0 || found == key + 1) return entry;
    if (++entry == entries) entry = 0;
  }
}

__global__ __launch_bounds__(kCountThreads) void group_in_block(
    const __grid_constant__ ScatterJob job, Segments segments, BlockCounters counters) {
  using WarpScan = cub::WarpScan<uint32_t>;
  __shared__ typename WarpScan::TempStorage scan_storage[kCountThreads / kWarp];
  __shared__ uint32_t claimed;
  extern __shared__ uint32_t counts[];  // later each group's first place; then the hash table
  let_next_kernel_start();

  const int updates = static_cast<int>(job.index.updates());
  const Batch batch(threadIdx.x, kCountThreads, updates);
  uint32_t keys[kCountBatch];
  const bool bad = (batch.has(0) && !job.reader.read(batch, keys)) | job.finds_bad_source();
  segments.clear_header(threadIdx.x, kCountThreads);
  for (int i = threadIdx.x; i < counters.entries * (segments.sparse ? 2 : 1); i += kCountThreads) {
    counts[i] = 0;
  }
  if (threadIdx.x == 0) claimed = 0;
  if (__syncthreads_or(bad)) {
    if (threadIdx.x == 0) segments.header->fault = 1;
    return;
  }

  uint32_t entries[kCountBatch];
  uint32_t ranks[kCountBatch];
#pragma unroll
  for (int i = 0; i < kCountBatch; ++i) {
    if (i * kCountThreads >= updates) break;
    entries[i] = segments.sparse && batch.has(i)
                     ? find_entry(counts + counters.entries, counters.entries, keys[i])
                     : keys[i];
    ranks[i] = take_place(counts, entries[i], batch.has(i));
  }
  __syncthreads();

  // For whole warps. A group without an entry is empty.
  const auto list = [&](int group, bool has_entry, uint32_t entry) {
    const uint32_t count = has_entry ? counts[entry] : 0;
    uint32_t before, total;
    WarpScan(scan_storage[threadIdx.x / kWarp]).ExclusiveSum(count, before, total);
    before += __shfl_sync(kAllLanes, threadIdx.x % kWarp == 0 ? atomicAdd(&claimed, total) : 0, 0);
    if (has_entry) counts[entry] = before;
    if (group >= segments.groups) return;
    counters.begin[group] = before;
    counters.end[group] = before + count;
    segments.enlist_if_long(group, count);
  };
  if (segments.sparse) {
    // The first update of each key stands for its group.
#pragma unroll
    for (int i = 0; i < kCountBatch; ++i) {
      if (i * kCountThreads >= updates) break;
      const int update = i * kCountThreads + threadIdx.x;
      if (batch.has(i)) counters.keys[update] = keys[i];
      list(update, batch.has(i) && ranks[i] == 0, entries[i]);
    }
  } else {
    for (int key = threadIdx.x; key - threadIdx.x % kWarp < counters.entries;
         key += kCountThreads) {
      list(key, key < counters.entries, key);
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kCountBatch; ++i) {
    if (batch.has(i))
      counters.order[counts[entries[i]] + ranks[i]] = i * kCountThreads + threadIdx.x;
  }
}

}  // namespace

void count_in_block(const ScatterJob& job, const Segments& segments, const CountedPlan& plan,
                    Scratch scratch, const Context& context) {
  const BlockCounters counters{static_cast<uint32_t>(plan.block_entries),
                               scratch.at<int32_t>(plan.keys_at),
                               scratch.at<int32_t>(plan.begin_at), scratch.at<int32_t>(plan.end_at),
                               scratch.at<int32_t>(plan.order_at)};
  launch<group_in_block>(context, {1, kCountThreads, size_t(plan.shared_bytes)}, job, segments,
                         counters);
}

}  // namespace torchops::cuda
