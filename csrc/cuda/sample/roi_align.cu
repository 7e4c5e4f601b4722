// The gradient of roi_align. A block takes a tile of pixels and lists the boxes that reach it. A
// thread then sums a vector of one pixel's channels in registers, so nothing is added atomically.
#include "core/problem/roi_box.h"
#include "cuda/common/report_fault.cuh"
#include "cuda/sample/channel_sums.cuh"
#include "cuda/sample/sample.h"

namespace torchops::cuda {
namespace {

using sample::Box;
using sample::BoxBounds;
using sample::Span;

constexpr int kTileWidth = 8;  // a sector of float32
constexpr int kBoxesPerRound = 2048;

template <typename T>
struct BoxJob {
  RoiAlignProblem problem;
  ChannelStrips strips;
  PixelGradients out;
  BoxBounds* bounds;
  Box<T>* boxes;

  // Calls visit(gradient, weight) for each bin of the box that reads the pixel. `row` is y, counted
  // over all images.
  template <typename Visitor>
  __device__ __forceinline__ void for_each_reader(int box, int x, int y, int row, int channel,
                                                  Visitor&& visit) const {
    const BoxBounds reach = bounds[box];
    if (!reach.columns.holds(x) || !reach.rows.holds(row)) return;
    const Box<T> described = boxes[box];
    described.for_each_reader(x, y, problem.bins[0], [&](int bin, auto weight) {
      visit(sample::address_in<T>(problem.gradient, box, channel, bin), weight);
    });
  }

  // For an output that an interval did not prove.
  __device__ __noinline__ T redo(int x, int y, int row, int channel) const {
    ExactSum<sample::RealOf<T>> total{};
    for (int box = 0; box < problem.boxes; ++box) {
      for_each_reader(box, x, y, row, channel, [&](const T* gradient, auto weight) {
        total.add(weight * sample::widen(*gradient));
      });
    }
    return sample::round_terms<T>(total);
  }
};

template <typename T>
__global__ void describe_boxes(const __grid_constant__ BoxJob<T> job, const char* op,
                               FaultRecord* record) {
  const int box = blockIdx.x * kSampleThreads + threadIdx.x;
  if (box >= job.problem.boxes) return;
  const Box<T> described(job.problem, box);
  job.boxes[box] = described;
  IndexFault fault{.op = op};
  if (!described.find_bounds(job.problem, box, job.bounds[box], fault)) report_fault(record, fault);
}

template <typename T>
__global__ __launch_bounds__(kSampleThreads) void sum_boxes(const __grid_constant__ BoxJob<T> job,
                                                            int tiles_per_row, int tile_height) {
  __shared__ int listed[kBoxesPerRound];
  __shared__ int listed_count;
  const RoiAlignProblem& problem = job.problem;
  const int left = blockIdx.x % tiles_per_row * kTileWidth;
  const int top = blockIdx.x / tiles_per_row * tile_height;
  const int place = threadIdx.x >> job.strips.lane_bits;
  const int x = left + place % kTileWidth;
  const int row = top + place / kTileWidth;
  const int image = row / problem.sizes[1];
  const int y = row - image * problem.sizes[1];
  const ChannelRange channels(job.strips, blockIdx.y, problem.channels);
  const bool has_work = x < problem.sizes[0] && image < problem.images && channels.count > 0;

  ChannelSums<T> sums{};
  for (int first = 0; first < problem.boxes; first += kBoxesPerRound) {
    __syncthreads();
    if (threadIdx.x == 0) listed_count = 0;
    __syncthreads();
    const int end = lesser(first + kBoxesPerRound, problem.boxes);
#pragma unroll 4
    for (int box = first + threadIdx.x; box < end; box += kSampleThreads) {
      const BoxBounds reach = job.bounds[box];
      if (reach.columns.meets({left, left + kTileWidth}) &&
          reach.rows.meets({top, top + tile_height})) {
        listed[atomicAdd(&listed_count, 1)] = box;
      }
    }
    __syncthreads();
    for (int i = 0; has_work && i < listed_count; ++i) {
      job.for_each_reader(
          listed[i], x, y, row, channels.first, [&](const T* gradient, auto weight) {
            sums.add(weight, load_channels(problem.gradient, gradient, channels.count));
          });
    }
  }
  if (!has_work) return;

  const int64_t pixels = int64_t{problem.sizes[0]} * problem.sizes[1];
  T* const out = static_cast<T*>(job.out.data) + image * job.out.image_stride +
                 channels.first * pixels + int64_t{y} * problem.sizes[0] + x;
  for (unsigned unproved = sums.write(out, pixels, channels.count); unproved != 0;
       unproved &= unproved - 1) {
    const int i = __ffs(unproved) - 1;
    out[i * pixels] = job.redo(x, y, row, channels.first + i);
  }
}

}  // namespace

int64_t roi_align_scratch_bytes(const RoiAlignProblem& problem) {
  return problem.boxes * (sizeof(BoxBounds) + sizeof(Box<double>));
}

void roi_align_gradient(const char* op, const RoiAlignProblem& problem, PixelGradients out,
                        void* scratch, const Context& context) {
  const ChannelStrips strips(problem.channels);
  const int tile_height = (kSampleThreads >> strips.lane_bits) / kTileWidth;
  const auto tiles_per_row = static_cast<int>(ceil_div(problem.sizes[0], kTileWidth));
  const dim3 tiles(tiles_per_row * ceil_div(problem.images * problem.sizes[1], tile_height),
                   strips.strips);
  auto* const bounds = static_cast<BoxBounds*>(scratch);
  visit_float(problem.dtype, [&]<typename T>(T) {
    const BoxJob<T> job{problem, strips, out, bounds,
                        reinterpret_cast<Box<T>*>(bounds + problem.boxes)};
    const auto blocks = static_cast<unsigned>(ceil_div(problem.boxes, kSampleThreads));
    launch<describe_boxes<T>>(context, {blocks, kSampleThreads}, job, op, context.fault);
    launch<sum_boxes<T>>(context, {tiles, kSampleThreads}, job, tiles_per_row, tile_height);
  });
}

}  // namespace torchops::cuda
