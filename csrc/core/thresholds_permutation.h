// These change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// About 40 µs of work on one core, which repays waking another thread.
inline constexpr int64_t kPermutationCpuGrain = 16384;

}  // namespace torchops::thresholds
