// The grid's gradient of grid_sample: a thread takes one point, and sums over the channels.
#include "core/problem/grid_sampler.h"
#include "cuda/sample/channel_sums.cuh"
#include "cuda/sample/sample.h"

namespace torchops::cuda {
namespace {

// More than four taps need twice the registers.
template <typename Sampler>
constexpr int kBlocks = kSampleBlocks<typename Sampler::T> / (Sampler::kTaps > 4 ? 2 : 1);

template <typename Sampler, typename T = typename Sampler::T>
__global__ __launch_bounds__(kSampleThreads, kBlocks<Sampler>) void sum_coordinates(
    const __grid_constant__ Sampler sampler, T* out) {
  constexpr int kDims = Sampler::kDims;
  constexpr int kTaps = Sampler::kTaps;
  const GridSampleProblem& problem = sampler.problem;
  const unsigned i = blockIdx.x * kSampleThreads + threadIdx.x;
  const int image = i / problem.points;
  const int point = i - image * problem.points;
  if (image >= problem.images) return;
  const auto stencil = sampler.stencil_of(sampler.point_at(image, point));

  FastSum<T> sums[kDims] = {};
  const int channels = stencil.reads_any ? static_cast<int>(problem.channels) : 0;
  for (int first = 0; first < channels; first += kSampleVector) {
    const auto load = [&](const Planes& planes, int position) {
      return load_channels(planes, sample::address_in<T>(planes, image, first, position),
                           channels - first);
    };
    const Channels<T> gradient = load(problem.gradient, point);
    Channels<T> taps[kTaps] = {};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (stencil.pixels[tap] >= 0) taps[tap] = load(problem.input, stencil.pixels[tap]);
    }
#pragma unroll
    for (int c = 0; c < kSampleVector; ++c) {
      if (first + c >= channels) break;
      typename Sampler::Real values[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) values[tap] = widened(taps[tap].at[c]);
#pragma unroll
      for (int axis = 0; axis < kDims; ++axis) {
        sums[axis].add_real(stencil.term(values, axis, widened(gradient.at[c])));
      }
    }
  }

  out += int64_t{i} * kDims;
  unsigned unproved = 0;
#pragma unroll
  for (int axis = 0; axis < kDims; ++axis) {
    T result;
    if (!sums[axis].try_round(result)) unproved |= 1U << axis;
    out[axis] = result;
  }
  for (; unproved != 0; unproved &= unproved - 1) {
    const int axis = __ffs(unproved) - 1;
    out[axis] = sampler.redo_coordinate(image, point, axis);
  }
}

}  // namespace

void grid_sample_grid_gradient(const GridSampleProblem& problem, void* out,
                               const Context& context) {
  const auto blocks =
      static_cast<unsigned>(ceil_div(problem.images * problem.points, kSampleThreads));
  sample::visit_sampler<true>(problem, [&]<typename Sampler>(const Sampler& sampler) {
    launch<sum_coordinates<Sampler>>(context, {blocks, kSampleThreads}, sampler,
                                     static_cast<typename Sampler::T*>(out));
  });
}

}  // namespace torchops::cuda
