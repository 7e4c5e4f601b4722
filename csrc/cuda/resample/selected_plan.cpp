#include "cuda/resample/selected_plan.h"

#include <algorithm>

namespace torchops::cuda {
namespace {

// Leaves room for five blocks on a multiprocessor, so that some write while others wait to read
// (sweep, H100). It also keeps the numbers of a tile's elements and outputs within 16 bits.
constexpr int64_t kMaxSharedBytes = 44 << 10;
// Of channels that are last in memory, a tile takes one sector, and so has room for more rows.

SelectedPlan::Radix radix(int64_t size) { return {static_cast<int>(size), Divisor(size)}; }

// The most outputs whose windows touch some run of `pixels` pixels.
int64_t most_readers(const resample::Axis& axis, int64_t pixels) {
  if (pixels == axis.inputs) return axis.outputs;
  const int64_t bound = axis.rule == resample::Rule::AdaptivePool
                            ? pixels * axis.outputs / axis.inputs + 2
                            : (pixels + axis.kernel - 2) / axis.stride + 1;
  return std::min<int64_t>(bound, axis.outputs);
}

// Gives the plan tiles of at most `rows` rows in all. Returns whether they fit in shared memory.
bool try_tiles(const resample::Problem& problem, int64_t rows, SelectedPlan& plan) {
  const auto& [depth, height, width] = problem.axes;
  plan.rows = static_cast<int>(resample::even_part(height.inputs, rows));
  plan.slices = static_cast<int>(resample::even_part(depth.inputs, rows / height.inputs));
  plan.planes =
      static_cast<int>(resample::even_part(plan.all_planes, rows / height.inputs / depth.inputs));
  plan.output_slices = radix(most_readers(depth, plan.slices));
  plan.output_rows = radix(most_readers(height, plan.rows));
  const int64_t lines = int64_t{plan.planes} * plan.channels.size;
  const int64_t elements = round_up(lines * plan.slices * plan.rows * width.inputs, 4);
  const int64_t outputs =
      round_up(lines * plan.output_slices.size * plan.output_rows.size * width.outputs + 1, 4);
  plan.elements = static_cast<int>(elements);
  plan.outputs = static_cast<int>(outputs);
  plan.shared_bytes = 4 * elements + (4 + size_of(problem.dtype)) * outputs;
  return plan.shared_bytes <= kMaxSharedBytes;
}

}  // namespace

std::optional<SelectedPlan> plan_selected(const resample::Problem& problem,
                                          const DeviceLimits& limits) {
  const auto& [depth, height, width] = problem.axes;
  const int64_t all_rows = problem.images * problem.channels * depth.inputs * height.inputs;
  if (all_rows > INT32_MAX) return std::nullopt;

  SelectedPlan plan;
  if (problem.result.channel_stride == 1 && problem.result.strides[2] == problem.channels) {
    plan.inner_channels = static_cast<int>(problem.channels);
  }
  plan.outer_channels = radix(problem.channels / plan.inner_channels);
  plan.all_planes = static_cast<int>(problem.images * plan.outer_channels.size);
  plan.plane_size = int64_t{depth.inputs} * height.inputs * width.inputs;
  plan.channels = radix(std::min(plan.inner_channels, kSectorBytes / size_of(problem.dtype)));
  plan.output_columns = radix(width.outputs);

  // As large as fits, while every multiprocessor still gets some.
  int64_t rows =
      std::min(ceil_div(all_rows / plan.channels.size, int64_t{2} * limits.multiprocessors),
               ceil_div(kMaxSharedBytes / 4, int64_t{width.inputs} * plan.channels.size));
  for (; !try_tiles(problem, rows, plan); rows = rows * 7 / 8) {
    if (rows == 1) return std::nullopt;
  }
  plan.channel_tiles = radix(ceil_div(plan.inner_channels, plan.channels.size));
  plan.row_tiles = radix(ceil_div(height.inputs, plan.rows));
  plan.slice_tiles = radix(ceil_div(depth.inputs, plan.slices));
  plan.tiles = ceil_div(plan.all_planes, plan.planes) * plan.slice_tiles.size *
               plan.row_tiles.size * plan.channel_tiles.size;
  return plan;
}

}  // namespace torchops::cuda
