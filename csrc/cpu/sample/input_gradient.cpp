// The input's gradient of grid_sample. The points are grouped by cell with a counting sort, and
// then each pixel sums its neighbours, so threads share no output.
#include <algorithm>
#include <utility>

#include "core/problem/grid_sampler.h"
#include "cpu/common/workers.h"
#include "cpu/sample/pixel_sums.h"
#include "cpu/sample/sample.h"

namespace torchops::cpu {
namespace {

// Tasks for each thread, since the points may crowd in some of them.
constexpr int64_t kTasksPerWorker = 8;

// `points` and `keys` are counted over all images.
template <typename Sampler>
TORCHOPS_VECTORIZED void find_cells(const Sampler& sampler, Range points, int* keys) {
  int64_t image = points.begin / sampler.problem.points;
  auto point = static_cast<int>(points.begin % sampler.problem.points);
  for (int64_t i = points.begin; i < points.end; ++i) {
    keys[i] = sampler.cell_of(sampler.point_at(image, point));
    if (++point == sampler.problem.points) {
      point = 0;
      ++image;
    }
  }
}

void sort_by_cell(const GridSampleProblem& problem, const int* keys, sample::Cells cells,
                  int workers) {
  // A cursor starts at its cell's first place, and ends at the next cell's.
  int* const cursors = cells.bounds + 1;
  const auto for_each_point = [&](auto&& visit) {
    run_tasks(problem.images, workers, [&](int64_t image, int) {
      for (int point = 0; point < problem.points; ++point) {
        const int key = keys[image * problem.points + point];
        if (key >= 0) visit(point, cursors[image * problem.pixels + key]);
      }
    });
  };
  int* const end = cursors + problem.images * problem.pixels;
  std::fill(cells.bounds, end, 0);
  for_each_point([](int, int& cursor) { ++cursor; });
  int placed = 0;
  for (int* cursor = cursors; cursor != end; ++cursor) placed += std::exchange(*cursor, placed);
  for_each_point([&](int point, int& cursor) { cells.points[cursor++] = point; });
}

// With few channels, finding a pixel's terms costs more than adding them. So this takes each point
// once for `count` pixels of a row. False if an interval does not prove a result.
template <typename Sampler, typename T = typename Sampler::T>
TORCHOPS_INLINE bool try_sum_narrow_run(const Sampler& sampler, sample::Cells cells,
                                        typename Sampler::Pixel first, int count, T* out) {
  const GridSampleProblem& problem = sampler.problem;
  using Run = Lanes<SumLane<T>>;
  constexpr int kLanes = kPixelsPerRun * kSampleVector;
  double words[Run::kWords * kLanes] = {};
  const Run sums{words, kLanes};
  const auto neighbours = sampler.neighbours_of(first, cells, count);
  for (int i = 0; i < neighbours.count(); ++i) {
    const int number = neighbours.point(cells, i);
    const auto point = sampler.point_at(first.image, number);
    typename Sampler::Real gradients[kSampleVector];
    for (int c = 0; c < kSampleVector; ++c) {
      gradients[c] = c < problem.channels ? sampler.gradient_at(first.image, c, number) : 0;
    }
    auto pixel = first;
    pixel.at[0] = sampler.first_column(point);
    for (int tap = 0; tap < Sampler::kTaps / Sampler::kRuns; ++tap, ++pixel.at[0]) {
      const int place = pixel.at[0] - first.at[0];
      typename Sampler::Real weight;
      if (place < 0 || place >= count || !sampler.weight_of(point, pixel, weight)) continue;
      TORCHOPS_INDEPENDENT
      for (int c = 0; c < kSampleVector; ++c) {
        SumLane<T> lane = sums.load(place * kSampleVector + c);
        lane.add_real(weight * gradients[c]);
        sums.store(place * kSampleVector + c, lane);
      }
    }
  }
  bool is_proved = true;
  for (int64_t c = 0; c < problem.channels; ++c) {
    for (int64_t place = 0; place < count; ++place) {
      is_proved &=
          sums.load(place * kSampleVector + c).bounded().try_round(out[c * problem.pixels + place]);
    }
  }
  return is_proved;
}

// `pixels` are counted over all images.
template <typename Sampler>
TORCHOPS_VECTORIZED void sum_pixels(const Sampler& sampler, sample::Cells cells, Range pixels,
                                    PixelGradients out) {
  using T = typename Sampler::T;
  const GridSampleProblem& problem = sampler.problem;
  PixelSums<T> sums(problem.channels, problem.gradient.channel_stride);
  for (auto cell = static_cast<int>(pixels.begin); cell < pixels.end;) {
    const auto first = sampler.pixel_at(cell);
    const int count = lesser(lesser(kPixelsPerRun, static_cast<int>(pixels.end - cell)),
                             problem.sizes[0] - first.at[0]);
    const auto for_each_term = [&](int i, auto&& visit) TORCHOPS_INLINED_LAMBDA {
      auto pixel = first;
      pixel.number += i;
      pixel.at[0] += i;
      sampler.for_each_reader(
          pixel, cells, 0, 1, [&](int point, auto weight) TORCHOPS_INLINED_LAMBDA {
            visit(sample::address_in<T>(problem.gradient, pixel.image, 0, point), weight);
          });
    };
    T* const target = static_cast<T*>(out.data) + first.image * out.image_stride + first.number;
    if (sampler.neighbours_of(first, cells, count).count() == 0) {  // as beside a crop
      for (int64_t c = 0; c < problem.channels; ++c) {
        std::fill_n(target + c * problem.pixels, count, T{});
      }
    } else if (problem.channels > kSampleVector ||
               !try_sum_narrow_run(sampler, cells, first, count, target)) {
      sums.sum_run(count, for_each_term, target, problem.pixels);
    }
    cell += count;
  }
}

}  // namespace

int64_t grid_sample_scratch_bytes(const GridSampleProblem& problem) {
  return problem.images * (2 * int64_t{problem.points} + problem.pixels) * int64_t{sizeof(int)};
}

void grid_sample_input_gradient(const GridSampleProblem& problem, PixelGradients out) {
  const int64_t points = problem.images * problem.points;
  const int64_t pixels = problem.images * problem.pixels;
  const int workers = workers_for(
      (points * problem.reach() + pixels) * (problem.channels + thresholds::kCpuGroupingWork),
      thread_count());
  const Buffer<int> keys(points);
  const Buffer<int> sorted(points);
  const Buffer<int> bounds(pixels + 1);
  const sample::Cells cells{bounds.data(), sorted.data()};
  sample::visit_sampler<false>(problem, [&](const auto& sampler) {
    run_workers(workers, [&](int worker) {
      find_cells(sampler, share_of(points, workers, worker), keys.data());
    });
    sort_by_cell(problem, keys.data(), cells, workers);
    const int64_t tasks = workers == 1 ? 1 : lesser(workers * kTasksPerWorker, pixels);
    run_tasks(tasks, workers, [&](int64_t task, int) {
      sum_pixels(sampler, cells, share_of(pixels, tasks, task), out);
    });
  });
}

}  // namespace torchops::cpu
