// Finds the last update of each key. Tables hold an update's number + 1, so that 0 is empty.
#pragma once

#include "cuda/assign/job.cuh"
#include "cuda/scatter/hash.cuh"

namespace torchops::cuda {

// A hash table of (key, latest update so far), and a mark for each update that another overwrites.
// Both are in shared memory or both in global memory.
class OverwriteMarks {
 public:
  __device__ __forceinline__ OverwriteMarks(void* memory, uint32_t entries)
      : table_(static_cast<Entry*>(memory)),
        marks_(reinterpret_cast<uint8_t*>(table_ + entries)),
        entries_(entries) {}

  __device__ __forceinline__ bool has(uint32_t update) const { return marks_[update] != 0; }
  __device__ __forceinline__ void mark(uint32_t update) const { marks_[update] = 1; }

  // Of two updates that meet in an entry the earlier is marked, so in any order of arrival each
  // key's last update alone stays unmarked.
  __device__ __forceinline__ void enter(uint32_t key, uint32_t update) const {
    const Entry mine = Entry{key} << 32 | (update + 1);
    uint32_t hash = key * kGolden32;
    Entry expected = 0;
    for (;;) {
      const Entry found = atomicCAS(table_ + __umulhi(hash, entries_), expected, mine);
      if (found == expected) break;
      if (found >> 32 != key) {
        // A congruential generator of full period, so probes reach every entry and do not cluster.
        hash = hash * kGolden32 + 1;
      } else if (found > mine) {
        return mark(update);
      } else {
        expected = found;
      }
    }
    if (expected != 0) mark(static_cast<uint32_t>(expected) - 1);
  }

 private:
  using Entry = unsigned long long;
  static_assert(kGolden32 % 4 == 1);

  Entry* table_;
  uint8_t* marks_;
  uint32_t entries_;
};

// In shared memory. Finds most of the updates that another in the block's batch overwrites, so that
// a busy key costs global memory one atomic for each batch.
class RepeatFilter {
 public:
  __device__ __forceinline__ void clear() {
    for (int entry = threadIdx.x; entry < kSize; entry += kAssignThreads) latest_[entry] = 0;
  }

  // For the whole block, with `round` counting its calls. Items are numbered in the order of their
  // updates, so no entry of an earlier round survives a visit in this one.
  __device__ __forceinline__ void find(const AssignBatch& batch, const Destinations& to,
                                       uint32_t round, bool (&overwritten)[kAssignBatch]) {
    const auto item = [&](int i) { return round * kSize + i * kAssignThreads + threadIdx.x; };
    const auto entry = [&](int i) { return __umulhi(to.keys[i] * kGolden32, kSize); };
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      keys_[item(i) % kSize] = to.keys[i];
      if (batch.has(i)) atomicMax(latest_ + entry(i), item(i));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      const uint32_t latest = latest_[entry(i)];
      overwritten[i] = latest > item(i) && keys_[latest % kSize] == to.keys[i];
    }
  }

 private:
  static constexpr uint32_t kSize = kAssignThreads * kAssignBatch;

  uint32_t latest_[kSize], keys_[kSize];
};

}  // namespace torchops::cuda
