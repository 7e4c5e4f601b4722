#include "cuda/resample/plan.h"

#include <algorithm>

namespace torchops::cuda {
namespace {

constexpr std::string_view kByThread = "thread_per_pixel";
constexpr std::string_view kByLanes = "lanes_per_pixel";
constexpr std::string_view kByBlock = "block_per_pixel";

constexpr int kWarpBits = 5;
// With fewer terms, a thread spends longer merging its sums than adding.
constexpr int64_t kMinTermsPerLane = 8;
// From this enlargement on, neighbouring pixels' gradients lie so far apart that lanes should
// share a pixel and read its row together.
constexpr int64_t kMinStrideToShare = 4;

int floor_log2(int64_t value) {
  return bit_width(static_cast<uint64_t>(std::max<int64_t>(value, 1))) - 1;
}

bool has_vectors(const resample::Problem& problem, const resample::Images& images, int channels) {
  const auto is_aligned = [channels](int64_t elements) { return elements % channels == 0; };
  return channels > 1 && images.channel_stride == 1 && is_aligned(problem.channels) &&
         is_aligned(images.image_stride) && std::ranges::all_of(images.strides, is_aligned) &&
         reinterpret_cast<uintptr_t>(images.data) % 16 == 0;
}

}  // namespace

ResamplePlan plan_resample(const resample::Problem& problem, const DeviceLimits& limits,
                           std::string_view forced) {
  ResamplePlan plan;
  const int full = resample_channels(size_of(problem.dtype));
  if (problem.channels >= full) plan.channels_per_thread = full;
  plan.loads_vectors = has_vectors(problem, problem.grad, plan.channels_per_thread);
  plan.stores_vectors = has_vectors(problem, problem.result, plan.channels_per_thread);

  int64_t threads = problem.images * ceil_div(problem.channels, plan.channels_per_thread);
  for (const resample::Axis& axis : problem.axes) threads *= axis.inputs;
  const resample::Axis& width = problem.axes[2];
  const int64_t columns = typical_readers(width);
  const int64_t terms = typical_readers(problem.axes[1]) * columns;
  const int64_t stride = problem.channels_last() ? 1 : width.outputs / width.inputs;
  const int bits_to_coalesce =
      stride >= kMinStrideToShare ? std::min(floor_log2(stride), kWarpBits) : 0;
  const int bits_to_fill_device =
      floor_log2(int64_t{limits.multiprocessors} * limits.threads_per_multiprocessor / threads);
  plan.lane_bits = std::min(std::max(bits_to_coalesce, bits_to_fill_device),
                            floor_log2(terms / kMinTermsPerLane));
  plan.lane_bits = plan.lane_bits >= kResampleThreadBits ? kResampleThreadBits
                                                         : std::min(plan.lane_bits, kWarpBits);
  if (forced == kByThread) plan.lane_bits = 0;
  if (forced == kByLanes) plan.lane_bits = std::clamp(plan.lane_bits, 2, kWarpBits);
  if (forced == kByBlock) plan.lane_bits = kResampleThreadBits;
  plan.column_bits = std::min(plan.lane_bits, floor_log2(columns));

  const std::string_view shared_by = plan.lane_bits <= kWarpBits ? kByLanes : kByBlock;
  plan.summary = {plan.lane_bits == 0 ? kByThread : shared_by, 2, table_bytes(problem)};
  return plan;
}

StrategyList resample_strategies() { return {{kByThread}, {kByLanes}, {kByBlock}}; }

}  // namespace torchops::cuda
