// The terms of both gradients of grid_sample, for host and device.
//
// For the input, a pixel has a term for each point that reads it: the product of the axes' weights,
// x first, times the point's gradient. The points are grouped by cell, which is the first pixel
// that they read, so a pixel finds its terms in the few cells that end at it.
//
// For the grid, a coordinate has a term for each channel: the slope of the interpolated channel,
// times its gradient.
#pragma once

#include "core/problem/grid_axis.h"

namespace torchops::sample {

TORCHOPS_INLINE constexpr int power(int base, int exponent) {
  int result = 1;
  for (int i = 0; i < exponent; ++i) result *= base;
  return result;
}

// Cell c, counted over all images, has points[bounds[c]] to points[bounds[c + 1] - 1], in any
// order.
struct Cells {
  int* bounds;
  int* points;  // numbered within their image
};

// The points that may read one pixel, as one list. Cells along x adjoin, and form a run.
template <int kRuns>
struct Neighbours {
  int ends[kRuns];    // of each run in this list
  int shifts[kRuns];  // from a place in this list to its place in Cells::points

  TORCHOPS_INLINE int count() const { return ends[kRuns - 1]; }

  TORCHOPS_INLINE int point(const Cells& cells, int i) const {
    int shift = shifts[0];
    TORCHOPS_EACH_TAP
    for (int run = 1; run < kRuns; ++run) {
      if (i >= ends[run - 1]) shift = shifts[run];
    }
    return cells.points[i + shift];
  }
};

// The pixels that one point reads.
template <typename Real, int kDims, int kAxisTaps>
struct Stencil {
  static constexpr int kTaps = power(kAxisTaps, kDims);

  AxisTaps<Real, kAxisTaps> axes[kDims];
  int pixels[kTaps];  // x runs fastest; -1 outside the image
  bool reads_any;

  // The term of one channel, which has `values` at the pixels, for the coordinate `along`.
  TORCHOPS_INLINE Real term(const Real* values, int along, Real gradient) const {
    return slope<kDims>(values, along) * axes[along].scale * gradient;
  }

 private:
  template <int kAxes>
  TORCHOPS_INLINE Real slope(const Real* values, int along) const {
    if constexpr (kAxes == 0) {
      return *values;
    } else {
      const auto& axis = axes[kAxes - 1];
      Real sum = 0;
      TORCHOPS_EACH_TAP
      for (int k = 0; k < kAxisTaps; ++k) {
        const Real part = (along == kAxes - 1 ? axis.slopes[k] : axis.weights[k]) *
                          slope<kAxes - 1>(values + k * power(kAxisTaps, kAxes - 1), along);
        sum = k == 0 ? part : sum + part;
      }
      return sum;
    }
  }
};

template <typename Element, int kDimCount, int kAxisTaps, bool kOnCuda>
class GridSampler {
 public:
  using T = Element;
  using Real = MathType<T>;
  using PointStencil = Stencil<Real, kDimCount, kAxisTaps>;
  static constexpr int kDims = kDimCount;
  static constexpr int kTaps = PointStencil::kTaps;
  static constexpr int kRuns = kTaps / kAxisTaps;

  struct Point {
    T at[kDims];
  };

  struct Pixel {
    int image, number;
    int at[kDims];
  };

  GridSampleProblem problem;

  explicit GridSampler(const GridSampleProblem& given) : problem(given) {
    for (int axis = 0; axis < kDims; ++axis) axes_[axis] = {given, axis};
  }

  TORCHOPS_INLINE Point point_at(int64_t image, int point) const {
    Point found;
    TORCHOPS_EACH_TAP
    for (int axis = 0; axis < kDims; ++axis) {
      found.at[axis] = *address_in<T>(problem.grid, image, axis, point);
    }
    return found;
  }

  // Within the image; -1 for a point that reads no pixel.
  TORCHOPS_INLINE int cell_of(const Point& point) const {
    int cell = 0;
    TORCHOPS_EACH_TAP
    for (int axis = kDims - 1; axis >= 0; --axis) {
      const int first = taps_of(point, axis).first_pixel(problem.sizes[axis]);
      cell = cell < 0 || first < 0 ? -1 : cell * problem.sizes[axis] + first;
    }
    return cell;
  }

  // `cell` is counted over all images.
  TORCHOPS_INLINE Pixel pixel_at(int cell) const {
    Pixel pixel;
    auto rest = static_cast<unsigned>(cell);
    TORCHOPS_EACH_TAP
    for (int axis = 0; axis < kDims; ++axis) {
      pixel.at[axis] = static_cast<int>(rest % static_cast<unsigned>(problem.sizes[axis]));
      rest /= static_cast<unsigned>(problem.sizes[axis]);
    }
    pixel.image = static_cast<int>(rest);
    pixel.number = cell - pixel.image * problem.pixels;
    return pixel;
  }

  // Of `width` pixels in one row, from `pixel` on.
  TORCHOPS_INLINE Neighbours<kRuns> neighbours_of(const Pixel& pixel, const Cells& cells,
                                                  int width = 1) const {
    const int reach = problem.reach();
    Neighbours<kRuns> found;
    int count = 0;
    TORCHOPS_EACH_TAP
    for (int run = 0; run < kRuns; ++run) {
      const int up = run % kAxisTaps;
      const int back = run / kAxisTaps;
      int begin = 0;
      int end = 0;
      if (greater(up, back) < reach && up <= pixel.at[1] && back <= pixel.at[kDims - 1]) {
        const int last = pixel.image * problem.pixels + pixel.number -
                         (back * problem.sizes[1] + up) * problem.sizes[0];
        begin = cells.bounds[last - lesser(reach - 1, pixel.at[0])];
        end = cells.bounds[last + width];
      }
      found.shifts[run] = begin - count;
      count += end - begin;
      found.ends[run] = count;
    }
    return found;
  }

  // The point reads no pixel but in this column and the problem.reach() - 1 after it.
  TORCHOPS_INLINE int first_column(const Point& point) const {
    return taps_of(point, 0).first_pixel(problem.sizes[0]);
  }

  // False if the point does not read the pixel.
  TORCHOPS_INLINE bool weight_of(const Point& point, const Pixel& pixel, Real& weight) const {
    bool reads = true;
    TORCHOPS_EACH_TAP
    for (int axis = 0; axis < kDims; ++axis) {
      Real factor;
      reads &= taps_of(point, axis).weight_of(pixel.at[axis], factor);
      weight = axis == 0 ? factor : weight * factor;
    }
    return reads;
  }

  // Calls visit(point, weight) for the pixel's neighbours first, first + stride, ... that read it.
  template <typename Visitor>
  TORCHOPS_INLINE void for_each_reader(const Pixel& pixel, const Cells& cells, int first,
                                       int stride, Visitor&& visit) const {
    const Neighbours<kRuns> neighbours = neighbours_of(pixel, cells);
    for (int i = first; i < neighbours.count(); i += stride) {
      const int point = neighbours.point(cells, i);
      Real weight;
      if (weight_of(point_at(pixel.image, point), pixel, weight)) visit(point, weight);
    }
  }

  TORCHOPS_INLINE PointStencil stencil_of(const Point& point) const {
    PointStencil stencil;
    TORCHOPS_EACH_TAP
    for (int axis = 0; axis < kDims; ++axis) stencil.axes[axis] = taps_of(point, axis);
    stencil.reads_any = false;
    TORCHOPS_EACH_TAP
    for (int tap = 0; tap < kTaps; ++tap) {
      int pixel = 0;
      TORCHOPS_EACH_TAP
      for (int axis = kDims - 1; axis >= 0; --axis) {
        const int at = stencil.axes[axis].pixels[tap / power(kAxisTaps, axis) % kAxisTaps];
        const bool is_inside = pixel >= 0 && at >= 0 && at < problem.sizes[axis];
        pixel = is_inside ? pixel * problem.sizes[axis] + at : -1;
      }
      stencil.pixels[tap] = pixel;
      stencil.reads_any |= pixel >= 0;
    }
    return stencil;
  }

  // One channel of the input at the stencil's pixels.
  TORCHOPS_INLINE void read(const PointStencil& stencil, int64_t image, int64_t channel,
                            Real* values) const {
    TORCHOPS_EACH_TAP
    for (int tap = 0; tap < kTaps; ++tap) {
      const int pixel = stencil.pixels[tap];
      values[tap] = pixel < 0 ? 0 : widened(*address_in<T>(problem.input, image, channel, pixel));
    }
  }

  TORCHOPS_INLINE Real gradient_at(int64_t image, int64_t channel, int point) const {
    return widened(*address_in<T>(problem.gradient, image, channel, point));
  }

  // The gradient of one coordinate, where an interval did not prove it.
  TORCHOPS_OUTLINE T redo_coordinate(int64_t image, int point, int axis) const {
    const PointStencil stencil = stencil_of(point_at(image, point));
    ExactSum<Real> sum{};
    for (int64_t channel = 0; channel < problem.channels; ++channel) {
      Real values[kTaps];
      read(stencil, image, channel, values);
      sum.add(stencil.term(values, axis, gradient_at(image, channel, point)));
    }
    return round_terms<T>(sum);
  }

 private:
  static constexpr ForwardKernel kForward = kOnCuda      ? ForwardKernel::Cuda
                                            : kDims == 2 ? ForwardKernel::Cpu2d
                                                         : ForwardKernel::Cpu3d;

  TORCHOPS_INLINE AxisTaps<Real, kAxisTaps> taps_of(const Point& point, int axis) const {
    return axes_[axis].template taps<kAxisTaps>(widened(point.at[axis]));
  }

  // CUDA widens 16-bit coordinates, and the CPU does not.
  GridAxis<std::conditional_t<kOnCuda, Real, T>, kForward> axes_[kDims];
};

// Calls visitor(sampler) with the problem's GridSampler.
template <bool kOnCuda, typename Visitor>
void visit_sampler(const GridSampleProblem& problem, Visitor&& visitor) {
  visit_float(problem.dtype, [&]<typename T>(T) {
    if (problem.mode == SampleMode::Cubic) {
      visitor(GridSampler<T, 2, 4, kOnCuda>(problem));
    } else if (problem.dims == 2) {
      visitor(GridSampler<T, 2, 2, kOnCuda>(problem));
    } else {
      visitor(GridSampler<T, 3, 2, kOnCuda>(problem));
    }
  });
}

}  // namespace torchops::sample
