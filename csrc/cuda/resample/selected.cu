// The gradient of a max pool, in which most pixels have no term. A block takes a tile of the
// result. It links the outputs that chose each pixel into a list in shared memory, sums each list,
// and writes the tile once. The order of a list varies, but its sum is exact.
//
// A saved index must lie in its output's window, as those of the forward pass do; the tile that it
// names may not look at it otherwise. Needs no scratch.
#include "cuda/common/launch.cuh"
#include "cuda/common/resident_blocks.cuh"
#include "cuda/resample/resample.h"

namespace torchops::cuda {
namespace {

using resample::Axis;
using resample::Pixel;
using resample::Problem;

constexpr int kThreads = 256;

struct Interval {
  int begin, size;
};

// The outputs whose windows touch these pixels.
__device__ Interval readers_of(const Axis& axis, Interval pixels) {
  if (pixels.size == axis.inputs) return {0, axis.outputs};
  const int64_t begin = pixels.begin;
  const int64_t end = begin + pixels.size;
  const bool is_adaptive = axis.rule == resample::Rule::AdaptivePool;
  const int64_t first =
      is_adaptive
          ? begin * axis.outputs / axis.inputs
          : ceil_div(greater<int64_t>(begin + axis.padding - axis.kernel + 1, 0), axis.stride);
  const int64_t past = is_adaptive ? ceil_div(end * axis.outputs, axis.inputs)
                                   : ceil_div(end + axis.padding, axis.stride);
  return {static_cast<int>(first), static_cast<int>(lesser<int64_t>(past, axis.outputs) - first)};
}

// Takes the last digit from `number`.
__device__ __forceinline__ int take_digit(uint32_t& number, const SelectedPlan::Radix& radix) {
  const uint32_t rest = radix.divisor.divide_narrow(number);
  const uint32_t digit = number - rest * radix.size;
  number = rest;
  return static_cast<int>(digit);
}

struct Tile {
  int first_channel, first_plane, planes;
  Interval output_slices, output_rows;
  int64_t first_position;  // in a plane
  int positions;

  __device__ void locate(const Problem& problem, const SelectedPlan& plan) {
    const auto take = [](uint32_t& number, const SelectedPlan::Radix& tiles, int tile, int size) {
      const int begin = take_digit(number, tiles) * tile;
      return Interval{begin, lesser(tile, size - begin)};
    };
    const auto& [depth, height, width] = problem.axes;
    uint32_t number = blockIdx.x;
    // The last channels move back to fill a tile. Blocks that share them write the same bits.
    first_channel = lesser<int>(take_digit(number, plan.channel_tiles) * plan.channels.size,
                                plan.inner_channels - plan.channels.size);
    const Interval rows = take(number, plan.row_tiles, plan.rows, height.inputs);
    const Interval slices = take(number, plan.slice_tiles, plan.slices, depth.inputs);
    first_plane = static_cast<int>(number) * plan.planes;
    planes = lesser(plan.planes, plan.all_planes - first_plane);
    output_slices = readers_of(depth, slices);
    output_rows = readers_of(height, rows);
    first_position = (int64_t{slices.begin} * height.inputs + rows.begin) * width.inputs;
    positions = slices.size * rows.size * width.inputs;
  }
};

// Outputs are numbered from 1, so that 0 ends a list.
struct alignas(4) Link {
  uint16_t element, next;
};

template <typename T>
__device__ __noinline__ T redo(const Link* links, const T* terms, int output) {
  ExactSum<T> sum{};
  for (; output != 0; output = links[output].next) sum.add(terms[output]);
  return sum.round();
}

template <typename T>
__global__ void __launch_bounds__(kThreads, resident_blocks(kThreads, 5))
    sum_selected(const __grid_constant__ Problem problem,
                 const __grid_constant__ SelectedPlan plan) {
  extern __shared__ uint4 memory[];
  __shared__ Tile shared_tile;
  auto* const heads = reinterpret_cast<uint32_t*>(memory);
  auto* const links = reinterpret_cast<Link*>(heads + plan.elements);
  T* const terms = reinterpret_cast<T*>(links + plan.outputs);
  if (threadIdx.x == 0) shared_tile.locate(problem, plan);
  for (int i = threadIdx.x; i < plan.elements / 4; i += kThreads) memory[i] = {};
  __syncthreads();

  const Tile tile = shared_tile;
#pragma unroll 2
  for (int i = threadIdx.x + 1; i < plan.outputs; i += kThreads) {
    uint32_t plane = i - 1;
    const int channel = take_digit(plane, plan.channels);
    const int x = take_digit(plane, plan.output_columns);
    const int y = take_digit(plane, plan.output_rows);
    const int z = take_digit(plane, plan.output_slices);
    Link link{};
    if (y < tile.output_rows.size && z < tile.output_slices.size && plane < tile.planes) {
      uint32_t image = tile.first_plane + plane;
      const int outer_channel = take_digit(image, plan.outer_channels);
      const Pixel output{image,
                         outer_channel + tile.first_channel + channel,
                         {tile.output_slices.begin + z, tile.output_rows.begin + y, x}};
      const uint64_t place = *problem.indices.at<uint64_t>(output) - tile.first_position;
      terms[i] = *problem.grad.at<T>(output);
      if (place < tile.positions) {
        link.element =
            (plane * tile.positions + static_cast<int>(place)) * plan.channels.size + channel;
        link.next = atomicExch(&heads[link.element], i);
      }
    }
    links[i] = link;
  }
  if (threadIdx.x == 0) terms[0] = T{};
  __syncthreads();

  // The head of a list replaces its term by the sum.
  for (int i = threadIdx.x + 1; i < plan.outputs; i += kThreads) {
    if (heads[links[i].element] != i) continue;
    FastSum<T> sum{};
#pragma unroll 1
    for (int output = i; output != 0; output = links[output].next) sum.add(terms[output]);
    T result;
    if (!sum.try_round(result)) result = redo(links, terms, i);
    terms[i] = result;
  }
  __syncthreads();

  T* const out = static_cast<T*>(problem.result.data) + tile.first_channel +
                 (tile.first_plane * plan.plane_size + tile.first_position) * plan.inner_channels;
  const int elements = tile.planes * tile.positions * plan.channels.size;
  if (plan.channels.size == plan.inner_channels) {
#pragma unroll 4
    for (int i = threadIdx.x; i < elements; i += kThreads) out[i] = terms[heads[i]];
    return;
  }
#pragma unroll 2
  for (int i = threadIdx.x; i < elements; i += kThreads) {
    uint32_t position = i;
    const int channel = take_digit(position, plan.channels);
    out[int64_t{position} * plan.inner_channels + channel] = terms[heads[i]];
  }
}

}  // namespace

void run_selected(const Problem& problem, const SelectedPlan& plan, const Context& context) {
  const Grid grid{static_cast<unsigned>(plan.tiles), kThreads,
                  static_cast<size_t>(plan.shared_bytes)};
  visit_float(problem.dtype,
              [&]<typename T>(T) { launch<sum_selected<T>>(context, grid, problem, plan); });
}

}  // namespace torchops::cuda
