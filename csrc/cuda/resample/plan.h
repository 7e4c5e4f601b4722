// How the threads of the resampling kernel share the pixels and their terms.
#pragma once

#include "core/problem/plan.h"
#include "core/problem/resample.h"
#include "core/problem/strategy.h"

namespace torchops::cuda {

inline constexpr int kResampleThreadBits = 8;

// A thread sums one pixel of this many channels, which share its weights and addresses.
constexpr int resample_channels(int element_bytes) { return element_bytes == 8 ? 4 : 8; }

struct ResamplePlan {
  int channels_per_thread = 1;  // or resample_channels()
  // 2^lane_bits threads share a pixel's terms: at most a warp, or else the whole block. Of these,
  // 2^column_bits lie along the width, and the others along the height.
  int lane_bits = 0, column_bits = 0;
  // Whether a thread's channels are one aligned vector.
  bool loads_vectors = false, stores_vectors = false;
  PlanSummary summary{};
};

ResamplePlan plan_resample(const resample::Problem& problem, const DeviceLimits& limits,
                           std::string_view forced);

StrategyList resample_strategies();

}  // namespace torchops::cuda
