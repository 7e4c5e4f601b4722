#include "cuda/resample/plan.h"

#include <algorithm>

namespace torchops::cuda {
namespace {

constexpr std::string_view kByThread = "thread_per_pixel";
constexpr std::string_view kByLanes = "lanes_per_pixel";
constexpr std::string_view kByBlock = "block_per_pixel";

// With fewer terms, a thread spends longer merging its sums than adding.
constexpr int64_t kMinTermsPerLane = 8;
// From this enlargement on, neighbouring pixels' gradients lie so far apart that lanes should share
// a pixel and read its row together. On an H100 that loses 30% at 2, and halves the time at 8.
constexpr int64_t kMinStrideToShare = 4;

int floor_log2(int64_t value) {
  return bit_width(static_cast<uint64_t>(std::max<int64_t>(value, 1))) - 1;
}

bool has_vectors(const resample::Problem& problem, const resample::Images& images, int channels) {
  const auto is_aligned = [channels](int64_t elements) { return elements % channels == 0; };
  return images.channel_stride == 1 && is_aligned(problem.channels) &&
         is_aligned(images.image_stride) && std::ranges::all_of(images.strides, is_aligned) &&
         reinterpret_cast<uintptr_t>(images.data) % 16 == 0;
}

// `waves` is how many times the threads would fill the device if none shared a pixel.
int choose_lane_bits(const resample::Problem& problem, double waves, std::string_view forced) {
  if (forced == kByThread) return 0;
  if (forced == kByBlock) return PixelsPlan::kThreadBits;
  const resample::Axis& width = problem.axes[2];
  const int64_t terms = typical_readers(problem.axes[1]) * typical_readers(width);
  const int64_t stride = problem.channels_last() ? 1 : width.outputs / width.inputs;
  const int to_coalesce = stride >= kMinStrideToShare ? std::min(floor_log2(stride), kWarpBits) : 0;
  const int to_fill_device = floor_log2(static_cast<int64_t>(1 / waves));
  const int bits =
      std::min(std::max(to_coalesce, to_fill_device), floor_log2(terms / kMinTermsPerLane));
  if (forced == kByLanes) return std::clamp(bits, 2, kWarpBits);
  return bits >= PixelsPlan::kThreadBits ? PixelsPlan::kThreadBits : std::min(bits, kWarpBits);
}

// Several rows repay their loop where they may have the same terms, or few (sweep, H100).
int64_t most_rows(const resample::Problem& problem, const PixelsPlan& plan) {
  constexpr int kTallWindow = 4;
  const resample::Axis& height = problem.axes[1];
  if (plan.channels_per_thread == 1 || height.inputs / height.outputs >= kTallWindow) {
    return PixelsPlan::kMaxRows;
  }
  return height.inputs > height.outputs && problem.terms == resample::Terms::Averaged ? kTallWindow
                                                                                      : 1;
}

bool has_narrow_offsets(const resample::Problem& problem) {
  const auto& [depth, height, width] = problem.axes;
  return std::max({problem.grad.offset(depth.outputs, height.outputs, width.outputs),
                   problem.grad.channel_stride, problem.result.channel_stride,
                   table_bytes(problem)}) <= INT32_MAX;
}

}  // namespace

PixelsPlan plan_pixels(const resample::Problem& problem, const DeviceLimits& limits,
                       std::string_view forced) {
  PixelsPlan plan;
  const int full = PixelsPlan::full_channels(size_of(problem.dtype));
  for (const int channels : {PixelsPlan::kFewChannels, full}) {
    if (problem.channels >= channels && has_narrow_offsets(problem))
      plan.channels_per_thread = channels;
  }
  plan.loads_vectors = has_vectors(problem, problem.grad, full);
  plan.stores_vectors = has_vectors(problem, problem.result, full);

  int64_t threads = problem.images * ceil_div(problem.channels, plan.channels_per_thread);
  for (const resample::Axis& axis : problem.axes) threads *= axis.inputs;
  const double waves =
      static_cast<double>(threads) / (limits.multiprocessors * limits.threads_per_multiprocessor);
  plan.lane_bits = choose_lane_bits(problem, waves, forced);
  plan.column_bits = std::min(plan.lane_bits, floor_log2(typical_readers(problem.axes[2])));
  if (plan.lane_bits == 0) {
    // Forcing lets a test reach this with a small call.
    const int64_t rows = forced == kByThread
                             ? PixelsPlan::kMaxRows
                             : std::min(static_cast<int64_t>(waves / 2), most_rows(problem, plan));
    plan.rows_per_thread = static_cast<int>(resample::even_part(problem.axes[1].inputs, rows));
  }
  const std::string_view shared_by = plan.lane_bits <= kWarpBits ? kByLanes : kByBlock;
  plan.summary = {plan.lane_bits == 0 ? kByThread : shared_by, 2, table_bytes(problem)};
  return plan;
}

StrategyList resample_strategies() { return {{kByThread}, {kByLanes}, {kByBlock}}; }

}  // namespace torchops::cuda
