// For the elementwise steps around a scatter. These change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// Fewer elements do not repay waking a CPU thread; PyTorch's own elementwise grain.
inline constexpr int64_t kElementwiseGrain = 32768;
// A block's size, and the elements that each thread takes so that several loads are in flight.
inline constexpr int kElementwiseThreads = 256;
inline constexpr int kElementwisePerThread = 4;

}  // namespace torchops::thresholds
