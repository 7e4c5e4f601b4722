// The gradient of roi_align. A block takes a tile of pixels and lists the boxes that reach it. A
// thread then sums some of one pixel's channels in registers, so nothing is added atomically.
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
// A thread takes a vector of this many strips, which share the search for a pixel's bins. Their
// sums fill half of the registers that two blocks on a multiprocessor leave a thread.
template <typename T>
constexpr int kStripsPerThread = sizeof(T) == 8 ? 2 : 4;

template <typename T>
struct BoxJob {
  RoiAlignProblem problem;
  ChannelStrips strips;
  PixelGradients out;
  BoxBounds* bounds;
  Box<T>* boxes;

  // `row` is counted over all images.
  __device__ __forceinline__ bool reaches(int box, int x, int row) const {
    const BoxBounds reach = bounds[box];
    return reach.columns.holds(x) && reach.rows.holds(row);
  }

  // For an output that an interval did not prove.
  __device__ __noinline__ T redo(int x, int y, int row, int channel) const {
    ExactSum<MathType<T>> total{};
    for (int box = 0; box < problem.boxes; ++box) {
      if (!reaches(box, x, row)) continue;
      boxes[box].for_each_reader(x, y, problem.bins[0], [&](int bin, auto weight) {
        total.add(weight * widened(*sample::address_in<T>(problem.gradient, box, channel, bin)));
      });
    }
    return sample::round_terms<T>(total);
  }
};

// Box::for_each_reader for the `lanes` threads of one pixel together. A weight along an axis costs
// more than its terms, so each thread works out that of another bin, and they share them.
template <typename T, typename Visitor>
__device__ __forceinline__ void share_readers(const Box<T>& box, int x, int y, int bins_per_row,
                                              int lanes, Visitor&& visit) {
  const int rank = threadIdx.x & (lanes - 1);
  const int first_lane = threadIdx.x % kWarp - rank;
  const unsigned team = ((1U << lanes) - 1) << first_lane;
  // A bit for each of the bins from `first` on that reads the pixel.
  const auto weigh = [&](const auto& axis, int first, int end, int pixel, auto& weight) {
    const bool reads = first + rank < end && axis.weight_of(first + rank, pixel, weight);
    return (__ballot_sync(team, reads) & team) >> first_lane;
  };
  const Span rows = box.down().bins_near(y);
  const Span columns = box.across().bins_near(x);
  for (int top = rows.begin; top < rows.end; top += lanes) {
    MathType<T> y_weights = 0;
    MathType<T> x_weights = 0;
    const unsigned down = weigh(box.down(), top, rows.end, y, y_weights);
    for (int left = columns.begin; down != 0 && left < columns.end; left += lanes) {
      const unsigned across = weigh(box.across(), left, columns.end, x, x_weights);
      for (unsigned rows_left = down; rows_left != 0; rows_left &= rows_left - 1) {
        const int i = __ffs(rows_left) - 1;
        const auto y_weight = __shfl_sync(team, y_weights, first_lane + i);
        for (unsigned columns_left = across; columns_left != 0; columns_left &= columns_left - 1) {
          const int j = __ffs(columns_left) - 1;
          visit((top + i) * bins_per_row + left + j,
                box.weight_of(y_weight, __shfl_sync(team, x_weights, first_lane + j)));
        }
      }
    }
  }
}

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
__global__ __launch_bounds__(kSampleThreads,
                             2) void sum_boxes(const __grid_constant__ BoxJob<T> job,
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
  const bool has_pixel = x < problem.sizes[0] && image < problem.images;
  constexpr int kStrips = kStripsPerThread<T>;
  const auto channels_of = [&](int strip) {
    return ChannelRange(job.strips, blockIdx.y * kStrips + strip, problem.channels);
  };

  ChannelSums<T> sums[kStrips] = {};
  const auto add_bin = [&](int box, int bin, MathType<T> weight) {
    const Planes& planes = problem.gradient;
    const T* const gradient = sample::address_in<T>(planes, box, 0, bin);
    Channels<T> loaded[kStrips] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto [first, count] = channels_of(strip);
      if (count > 0) {
        loaded[strip] = load_channels(planes, gradient + first * planes.channel_stride, count);
      }
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (channels_of(strip).count > 0) sums[strip].add(weight, loaded[strip]);
    }
  };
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
    for (int i = 0; has_pixel && i < listed_count; ++i) {
      const int box = listed[i];
      if (!job.reaches(box, x, row)) continue;
      const Box<T> described = job.boxes[box];
      share_readers(described, x, y, problem.bins[0], 1 << job.strips.lane_bits,
                    [&](int bin, auto weight) { add_bin(box, bin, weight); });
    }
  }
  if (!has_pixel) return;

  const int64_t pixels = int64_t{problem.sizes[0]} * problem.sizes[1];
  T* const out = static_cast<T*>(job.out.data) + image * job.out.image_stride +
                 int64_t{y} * problem.sizes[0] + x;
  unsigned unproved = 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const auto [first, count] = channels_of(strip);
    unproved |= sums[strip].write(out + first * pixels, pixels, count) << strip * kSampleVector;
  }
  for (; unproved != 0; unproved &= unproved - 1) {
    const int i = __ffs(unproved) - 1;
    const int channel = channels_of(i / kSampleVector).first + i % kSampleVector;
    out[channel * pixels] = job.redo(x, y, row, channel);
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
  const int64_t tiles = tiles_per_row * ceil_div(problem.images * problem.sizes[1], tile_height);
  auto* const bounds = static_cast<BoxBounds*>(scratch);
  visit_float(problem.dtype, [&]<typename T>(T) {
    const BoxJob<T> job{problem, strips, out, bounds,
                        reinterpret_cast<Box<T>*>(bounds + problem.boxes)};
    const auto blocks = static_cast<unsigned>(ceil_div(problem.boxes, kSampleThreads));
    launch<describe_boxes<T>>(context, {blocks, kSampleThreads}, job, op, context.fault);
    const dim3 blocks_of_tiles(tiles, ceil_div(strips.strips, kStripsPerThread<T>));
    launch<sum_boxes<T>>(context, {blocks_of_tiles, kSampleThreads}, job, tiles_per_row,
                         tile_height);
  });
}

}  // namespace torchops::cuda
