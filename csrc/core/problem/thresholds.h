// The cutoffs that several families share; any other is beside the planner or kernel that reads it.
// They change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// ---- Elementwise steps.

// Fewer elements do not repay waking a CPU thread; PyTorch's own elementwise grain.
inline constexpr int64_t kElementwiseGrain = 32768;
// A block's size, and the elements that each thread takes so that several loads are in flight.
inline constexpr int kElementwiseThreads = 256;
inline constexpr int kElementwisePerThread = 4;

// ---- CPU threads. Work is counted in float32 terms of a sum; set on a 16-core Xeon.

// A parallel region costs about 8 µs, however few of the pool's threads have work.
inline constexpr int64_t kCpuParallelMinWork = 1 << 15;
// A smaller share does not repay a thread's own setup, and the lines that it takes from others.
inline constexpr int64_t kCpuWorkPerThread = 1 << 11;

// ---- CPU scatters, groupings and segment reductions. No measurement is recorded for these.

// The share of one thread in a loop that only copies or checks elements.
inline constexpr int64_t kCpuScatterElementsPerThread = 1 << 15;
// Grouping an update costs about as much as adding this many terms.
inline constexpr int64_t kCpuGroupingWork = 8;
// One thread can write to this many places in turn without missing its TLB.
inline constexpr int64_t kCpuPartitionBuckets = 256;

}  // namespace torchops::thresholds
