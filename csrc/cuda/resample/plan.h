// How the threads of pixels.cu share the pixels and their terms.
#pragma once

#include "core/problem/plan.h"
#include "core/problem/resample.h"
#include "core/problem/strategy.h"

namespace torchops::cuda {

// A thread sums one pixel of several channels, which share its weights and addresses: a full vector
// of them, or kFewChannels, or one. Only with one are offsets 64-bit.
struct PixelsPlan {
  static constexpr int kThreadBits = 8;
  static constexpr int kFewChannels = 3;
  // Finding a thread's pixel costs about as much as 40 terms, which several rows then share.
  static constexpr int64_t kMaxRows = 8;
  static constexpr int full_channels(int element_bytes) { return element_bytes == 8 ? 4 : 8; }

  int channels_per_thread = 1;
  int rows_per_thread = 1;  // one after the other; only where threads share no pixel
  // 2^lane_bits threads share a pixel's terms: at most a warp, or else the whole block. Of these,
  // 2^column_bits lie along the width, and the others along the height.
  int lane_bits = 0, column_bits = 0;
  // Whether a thread's channels are one aligned vector.
  bool loads_vectors = false, stores_vectors = false;
  PlanSummary summary{};
};

PixelsPlan plan_pixels(const resample::Problem& problem, const DeviceLimits& limits,
                       std::string_view forced);

StrategyList resample_strategies();

}  // namespace torchops::cuda
