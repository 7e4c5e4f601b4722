// When a scatter's operands are worth rearranging. No measurement is recorded for these.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// Smaller operands stay in cache, where wasting most of each sector costs less than the launch of a
// copy.
inline constexpr int64_t kRearrangeMinElements = 1 << 20;
// A larger table than this many times the updates is never copied for speed, so that the cost of
// a call in place follows its updates.
inline constexpr int64_t kRearrangeMaxTablePerUpdate = 2;
// A thinner matrix leaves most of each transposed tile empty.
inline constexpr int64_t kTransposeMinSide = 16;
// A GPU scatters column by column without any copy if each column's slots fit in shared memory,
// and there are enough columns to give each multiprocessor one.
inline constexpr int64_t kByColumnMaxSlots = 4096;
inline constexpr int64_t kByColumnMinColumns = 128;

}  // namespace torchops::thresholds
