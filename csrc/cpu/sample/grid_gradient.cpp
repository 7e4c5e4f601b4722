// The grid's gradient of grid_sample: each point sums over the channels.
#include "core/problem/grid_sampler.h"
#include "cpu/common/sum_lanes.h"
#include "cpu/common/workers.h"
#include "cpu/sample/sample.h"

namespace torchops::cpu {
namespace {

// `points` and `out` are counted over all images.
template <typename Sampler, typename T = typename Sampler::T>
TORCHOPS_VECTORIZED void sum_coordinates(const Sampler& sampler, Range points, T* out) {
  constexpr int kDims = Sampler::kDims;
  const GridSampleProblem& problem = sampler.problem;
  int64_t image = points.begin / problem.points;
  auto point = static_cast<int>(points.begin % problem.points);
  for (int64_t i = points.begin; i < points.end; ++i) {
    const auto stencil = sampler.stencil_of(sampler.point_at(image, point));
    SumLane<T> sums[kDims] = {};
    for (int64_t channel = 0; stencil.reads_any && channel < problem.channels; ++channel) {
      typename Sampler::Real values[Sampler::kTaps];
      sampler.read(stencil, image, channel, values);
      const auto gradient = sampler.gradient_at(image, channel, point);
      for (int axis = 0; axis < kDims; ++axis) {
        sums[axis].add_real(stencil.term(values, axis, gradient));
      }
    }
    for (int axis = 0; axis < kDims; ++axis) {
      T& result = out[i * kDims + axis];
      if (!sums[axis].bounded().try_round(result)) {
        result = sampler.redo_coordinate(image, point, axis);
      }
    }
    if (++point == problem.points) {
      point = 0;
      ++image;
    }
  }
}

}  // namespace

void grid_sample_grid_gradient(const GridSampleProblem& problem, void* out) {
  const int64_t points = problem.images * problem.points;
  sample::visit_sampler<false>(problem, [&]<typename Sampler>(const Sampler& sampler) {
    const int workers = workers_for(points * problem.channels * Sampler::kTaps, thread_count());
    run_workers(workers, [&](int worker) {
      sum_coordinates(sampler, share_of(points, workers, worker),
                      static_cast<typename Sampler::T*>(out));
    });
  });
}

}  // namespace torchops::cpu
