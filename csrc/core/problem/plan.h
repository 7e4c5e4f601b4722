// What every planner reads and reports.
#pragma once

#include <cstdint>
#include <string_view>

namespace torchops {

inline constexpr int kWarpBits = 5;
// The least that a GPU moves to or from memory.
inline constexpr int kSectorBytes = 32;

struct DeviceLimits {
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes_per_block;  // with opt-in
};

// The part of a plan that torchops.explain shows.
struct PlanSummary {
  std::string_view strategy;
  int launches;
  int64_t scratch_bytes;
};

}  // namespace torchops
