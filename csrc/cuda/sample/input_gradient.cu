// The input's gradient of grid_sample. The points are grouped by cell, once for all channels. Then
// a thread sums a vector of one pixel's channels in registers, so nothing is added atomically.
//
// A long pixel is listed instead, in chunks, which warps sum in a second kernel. The last warp to
// finish a chunk of a pixel merges its partial sums.
#include "cuda/sample/cells.cuh"
#include "cuda/sample/channel_sums.cuh"
#include "cuda/sample/sample.h"

namespace torchops::cuda {
namespace {

// How many points a thread loads before it waits for the first.
constexpr int kPointsInFlight = 2;

struct ListSizes {
  int chunks, partials;
};

template <typename Sampler>
struct PixelJob {
  using T = typename Sampler::T;
  using Pixel = typename Sampler::Pixel;

  Sampler sampler;
  sample::Cells cells;
  ChannelStrips strips;
  PixelGradients out;
  ListSizes* listed;
  LongChunk* chunks;
  FastSum<T>* partials;  // (partial, channel)
  int* arrivals;         // (first partial of a pixel, strip)

  __device__ T* target(const Pixel& pixel, int channel) const {
    return static_cast<T*>(out.data) + pixel.image * out.image_stride +
           int64_t{channel} * sampler.problem.pixels + pixel.number;
  }

  // Sums the neighbours begin, begin + stride, ... before `end`.
  __device__ __forceinline__ ChannelSums<T> sum(
      const Pixel& pixel, const sample::Neighbours<Sampler::kRuns>& neighbours,
      ChannelRange channels, int begin, int end, int stride) const {
    const Planes& planes = sampler.problem.gradient;
    const T* const gradient = sample::address_in<T>(planes, pixel.image, channels.first, 0);
    ChannelSums<T> sums{};
    for (int i = begin; i < end; i += kPointsInFlight * stride) {
      int numbers[kPointsInFlight];
      typename Sampler::Point points[kPointsInFlight];
      Channels<T> gradients[kPointsInFlight];
#pragma unroll
      for (int k = 0; k < kPointsInFlight; ++k) {
        numbers[k] = neighbours.point(cells, lesser(i + k * stride, end - 1));
      }
#pragma unroll
      for (int k = 0; k < kPointsInFlight; ++k) {
        points[k] = sampler.point_at(pixel.image, numbers[k]);
        gradients[k] =
            load_channels(planes, gradient + numbers[k] * planes.position_stride, channels.count);
      }
#pragma unroll
      for (int k = 0; k < kPointsInFlight; ++k) {
        typename Sampler::Real weight;
        const bool reads = sampler.weight_of(points[k], pixel, weight);
        if (reads && i + k * stride < end) sums.add(weight, gradients[k]);
      }
    }
    return sums;
  }

  // Writes one output that an interval did not prove. `lanes` is 1, or kWarp for a whole warp.
  __device__ __noinline__ void redo(int cell, int channel, int lanes) const {
    const Pixel pixel = sampler.pixel_at(cell);
    const int lane = threadIdx.x % lanes;
    ExactSum<typename Sampler::Real> total{};
    sampler.for_each_reader(pixel, cells, lane, lanes, [&](int point, auto weight) {
      total.add(weight * sampler.gradient_at(pixel.image, channel, point));
    });
    total.carry();
    for (int other = 1; other < lanes; other *= 2) {
#pragma unroll 1
      for (int64_t& limb : total.limbs) limb += shuffle_xor(limb, other);
      total.specials |= shuffle_xor(total.specials, other);
    }
    if (lane == 0) *target(pixel, channel) = sample::round_terms<T>(total);
  }
};

__device__ __forceinline__ int chunks_of(int neighbours) {
  return (neighbours + kNeighboursPerChunk - 1) / kNeighboursPerChunk;
}

template <typename Sampler>
__global__
__launch_bounds__(kSampleThreads, kSampleBlocks<typename Sampler::T>) void sum_short_pixels(
    const __grid_constant__ PixelJob<Sampler> job) {
  const GridSampleProblem& problem = job.sampler.problem;
  const int cell =
      blockIdx.x * (kSampleThreads >> job.strips.lane_bits) + (threadIdx.x >> job.strips.lane_bits);
  const ChannelRange channels(job.strips, blockIdx.y, problem.channels);
  if (cell >= problem.images * problem.pixels || channels.count <= 0) return;
  const auto pixel = job.sampler.pixel_at(cell);
  const auto neighbours = job.sampler.neighbours_of(pixel, job.cells);

  if (neighbours.count() > kMaxShortNeighbours) {
    if (channels.first > 0) return;
    const int chunks = chunks_of(neighbours.count());
    LongChunk* const list = job.chunks + atomicAdd(&job.listed->chunks, chunks);
    const int first_partial = chunks > 1 ? atomicAdd(&job.listed->partials, chunks) : 0;
    for (int i = 0; i < chunks; ++i) list[i] = {cell, i, first_partial};
    return;
  }
  unsigned unproved = job.sum(pixel, neighbours, channels, 0, neighbours.count(), 1)
                          .write(job.target(pixel, channels.first), problem.pixels, channels.count);
  for (; unproved != 0; unproved &= unproved - 1) {
    job.redo(cell, channels.first + __ffs(unproved) - 1, 1);
  }
}

// For a whole warp: merges the sums of the lanes that have the same channels.
template <typename T>
__device__ __forceinline__ void merge_lanes(ChannelSums<T>& sums, int lane_bits) {
  for (int other = 1 << lane_bits; other < kWarp; other *= 2) {
#pragma unroll
    for (FastSum<T>& sum : sums.at) sum.merge(shuffle_xor(sum, other));
  }
}

// Past this multiprocessor's cache, since another one wrote it.
template <typename Sum>
__device__ __forceinline__ Sum load_partial(const Sum* partial) {
  double words[sizeof(Sum) / sizeof(double)];
#pragma unroll
  for (size_t i = 0; i < std::size(words); ++i) {
    words[i] = __ldcg(reinterpret_cast<const double*>(partial) + i);
  }
  return bit_cast<Sum>(words);
}

// For a whole warp, which has summed one strip of a chunk. True for the last warp of the pixel,
// whose `sums` become the pixel's.
template <typename Sampler, typename T>
__device__ __forceinline__ bool merge_chunks(const PixelJob<Sampler>& job, LongChunk chunk,
                                             int chunks, int strip, ChannelSums<T>& sums) {
  const int64_t width = job.sampler.problem.channels;
  const ChannelRange channels(job.strips, strip, width);
  const int lane = threadIdx.x % kWarp;
  const int share = lane >> job.strips.lane_bits;
  FastSum<T>* const partials = job.partials + chunk.first_partial * width + channels.first;
#pragma unroll
  for (int i = 0; i < kSampleVector; ++i) {
    if (share == 0 && i < channels.count) partials[chunk.number * width + i] = sums.at[i];
  }
  __threadfence();
  __syncwarp();
  int* const arrivals = job.arrivals + int64_t{chunk.first_partial} * job.strips.strips + strip;
  if (!__any_sync(kAllLanes, lane == 0 && atomicAdd(arrivals, 1) == chunks - 1)) return false;
  __threadfence();

  sums = {};
#pragma unroll 2
  for (int other = share; other < chunks; other += kWarp >> job.strips.lane_bits) {
#pragma unroll
    for (int i = 0; i < kSampleVector; ++i) {
      if (i < channels.count) sums.at[i].merge(load_partial(partials + other * width + i));
    }
  }
  merge_lanes(sums, job.strips.lane_bits);
  return true;
}

template <typename Sampler>
__global__
__launch_bounds__(kSampleThreads, kSampleBlocks<typename Sampler::T>) void sum_long_pixels(
    const __grid_constant__ PixelJob<Sampler> job) {
  constexpr int kWarps = kSampleThreads / kWarp;
  const GridSampleProblem& problem = job.sampler.problem;
  // The lanes that have the same channels each take a share of the chunk's points.
  const int share = threadIdx.x % kWarp >> job.strips.lane_bits;
  const int64_t tasks = int64_t{job.listed->chunks} * job.strips.strips;
  for (int64_t task = blockIdx.x * kWarps + threadIdx.x / kWarp; task < tasks;
       task += gridDim.x * kWarps) {
    const LongChunk chunk = job.chunks[task / job.strips.strips];
    const auto strip = static_cast<int>(task % job.strips.strips);
    const ChannelRange channels(job.strips, strip, problem.channels);
    const auto pixel = job.sampler.pixel_at(chunk.cell);
    const auto neighbours = job.sampler.neighbours_of(pixel, job.cells);
    const int begin = chunk.number * kNeighboursPerChunk;
    const int end =
        channels.count > 0 ? lesser(begin + kNeighboursPerChunk, neighbours.count()) : 0;
    auto sums =
        job.sum(pixel, neighbours, channels, begin + share, end, kWarp >> job.strips.lane_bits);
    merge_lanes(sums, job.strips.lane_bits);
    const int chunks = chunks_of(neighbours.count());
    if (chunks > 1 && !merge_chunks(job, chunk, chunks, strip, sums)) continue;

    unsigned unproved = sums.write(job.target(pixel, channels.first), problem.pixels,
                                   share == 0 ? channels.count : 0);
    __syncwarp();
    while (const unsigned waiting = __ballot_sync(kAllLanes, unproved != 0)) {
      const int owner = __ffs(waiting) - 1;
      const int channel = __shfl_sync(kAllLanes, channels.first + __ffs(unproved) - 1, owner);
      job.redo(chunk.cell, channel, kWarp);
      if (threadIdx.x % kWarp == owner) unproved &= unproved - 1;
    }
  }
}

template <typename T>
T* part_of(void* scratch, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(scratch) + offset);
}

}  // namespace

void grid_sample_input_gradient(const GridSampleProblem& problem, const CellsPlan& plan,
                                PixelGradients out, void* scratch, const Context& context) {
  check(cudaMemsetAsync(scratch, 0, plan.points, context.stream));
  const sample::Cells cells{part_of<int>(scratch, plan.bounds), part_of<int>(scratch, plan.points)};
  group_by_cell(problem, cells, part_of<char>(scratch, plan.scan), plan.chunks - plan.scan,
                context);

  const ChannelStrips strips = plan.channels;
  const dim3 short_blocks(
      ceil_div(problem.images * problem.pixels, kSampleThreads >> strips.lane_bits), strips.strips);
  // Several times what fits at once, so that chunks of unequal length even out.
  const auto long_blocks = static_cast<unsigned>(
      lesser<int64_t>(ceil_div(plan.max_chunks * strips.strips, kSampleThreads / kWarp),
                      context.limits.multiprocessors * 16));
  sample::visit_sampler<true>(problem, [&]<typename Sampler>(const Sampler& sampler) {
    const PixelJob<Sampler> job{sampler,
                                cells,
                                strips,
                                out,
                                part_of<ListSizes>(scratch, plan.counters),
                                part_of<LongChunk>(scratch, plan.chunks),
                                part_of<FastSum<typename Sampler::T>>(scratch, plan.partials),
                                part_of<int>(scratch, plan.arrivals)};
    launch<sum_short_pixels<Sampler>>(context, {short_blocks, kSampleThreads}, job);
    if (problem.points > kMaxShortNeighbours) {
      launch<sum_long_pixels<Sampler>>(context, {long_blocks, kSampleThreads}, job);
    }
  });
}

}  // namespace torchops::cuda
