// Multipliers for Fibonacci hashing: 2^32 and 2^64 over the golden ratio.
#pragma once

#include <cstdint>

namespace torchops::cuda {

inline constexpr uint32_t kGolden32 = 0x9e3779b9;
inline constexpr uint64_t kGolden64 = 0x9e3779b97f4a7c15;

}  // namespace torchops::cuda
