// Cutoffs of the CPU scatter. They change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// Waking a thread costs about as much as adding this many elements.
inline constexpr int64_t kCpuScatterElementsPerThread = 1 << 15;
// With more keys per update than this, visiting every key costs more than sorting the updates.
inline constexpr int64_t kCpuDenseMaxKeysPerUpdate = 8;
// A wider row repays its share of a grouping, and fills whole cache lines when gathered.
inline constexpr int64_t kCpuTableMaxWidth = 15;
// A larger table misses the processor's nearer caches at every update.
inline constexpr int64_t kCpuTableMaxElements = 1 << 18;
// A thread clears and merges its own table; fewer updates do not repay that.
inline constexpr int64_t kCpuTableMinUpdatesPerKey = 2;
// A table for one range of keys fits the second-level cache.
inline constexpr int64_t kCpuRangeTableElements = 1 << 15;
// Short slices share a table up to this size, which fits the first-level cache.
inline constexpr int64_t kCpuSliceTableElements = 1 << 10;
// One thread can write to this many places in turn without missing its TLB.
inline constexpr int64_t kCpuPartitionBuckets = 256;
// Groups up to this long are never split: merging the pieces would cost as much as adding them.
inline constexpr int64_t kCpuUnsplitGroupUpdates = 256;
// A larger pool of exact accumulators takes more memory and time than grouping the updates.
inline constexpr int64_t kCpuExactPoolBytesPerUpdate = 12;

}  // namespace torchops::thresholds
