// The terms of roi_align's gradient, for host and device.
//
// A box is cut into bins, and a bin averages a lattice of bilinear samples. A pixel has a term for
// each bin that reads it. Along each axis the bin's samples add their weights in order, and the
// term is (y weight × x weight / samples) × the bin's gradient. The positions of the samples are
// rounded as torchvision's forward pass rounds them, in T.
#pragma once

#include "core/problem/index_fault.h"
#include "core/problem/sample_steps.h"

namespace torchops::sample {

struct Span {
  int begin, end;

  TORCHOPS_INLINE bool holds(int i) const { return i >= begin && i < end; }
  TORCHOPS_INLINE bool meets(Span other) const { return begin < other.end && other.begin < end; }
};

template <typename T>
class BoxAxis {
 public:
  using Real = MathType<T>;

  BoxAxis() = default;
  TORCHOPS_INLINE BoxAxis(const RoiAlignProblem& problem, int axis, const T* roi)
      : size_(problem.sizes[axis]), bins_(problem.bins[axis]), fuses_(problem.fuses) {
    const Real scale = step<T>(static_cast<Real>(problem.spatial_scale));
    const Real shift = problem.aligned ? Real{-0.5} : 0;
    start_ = multiply_add<T>(widened(roi[1 + axis]), scale, shift, fuses_);
    Real length = step<T>(multiply_add<T>(widened(roi[3 + axis]), scale, shift, fuses_) - start_);
    if (!problem.aligned && length < 1) length = 1;
    bin_ = step<T>(length / number(bins_));
    bins_per_pixel_ = 1 / bin_;
    samples_ = problem.sampling_ratio;
    if (samples_ == 0 && bin_ > 0 && bin_ < Real{kMaxSamplePositions}) {
      samples_ = static_cast<int>(std::ceil(bin_));
    }
    // A sample's position takes eight roundings, each of at most half of kUlp times this size. The
    // searches below round fewer times, and no more coarsely.
    constexpr Real kUlp = Real{1} / static_cast<Real>(int64_t{1} << Format<T>::kFractionBits);
    slack_ = 8 * kUlp * (std::fabs(start_) + std::fabs(length) + 2);
  }

  TORCHOPS_INLINE int samples() const { return samples_; }

  // Holds every pixel that the box reads.
  TORCHOPS_INLINE Span pixels() const {
    const Real end = start_ + bin_ * static_cast<Real>(bins_);
    return overlap(lesser(start_, end) - slack_ - 1,
                   greater(greater(start_, end) + slack_, Real{0}) + 1, size_);
  }

  // Holds every bin that reads the pixel.
  TORCHOPS_INLINE Span bins_near(int pixel) const {
    return near(pixel, start_, bins_per_pixel_, bins_);
  }

  // False if no sample of the bin reads the pixel.
  TORCHOPS_INLINE bool weight_of(int bin, int pixel, Real& weight) const {
    const Real origin = multiply_add<T>(number(bin), bin_, start_, fuses_);
    const Span span = near(pixel, origin, bins_per_pixel_ * static_cast<Real>(samples_), samples_);
    bool reads = false;
    weight = 0;
    for (int i = span.begin; i < span.end; ++i) {
      const Real middle = step<T>(static_cast<Real>(static_cast<float>(i) + 0.5F));
      Real at = step<T>(origin + step<T>(step<T>(middle * bin_) / number(samples_)));
      if (at < -1 || at > number(size_)) continue;
      if (at < 0) at = 0;
      const int below = at > 0 ? lesser(static_cast<int>(at), size_ - 1) : 0;
      const Real fraction = below == size_ - 1 ? 0 : at - static_cast<Real>(below);
      if (pixel != below && pixel != below + 1) continue;
      weight += pixel == below ? 1 - fraction : fraction;
      reads = true;
    }
    return reads;
  }

 private:
  TORCHOPS_INLINE static Real number(int value) { return step<T>(static_cast<Real>(value)); }

  // The units of [0, count) that meet the range between a and b; all, if either is NaN.
  TORCHOPS_INLINE static Span overlap(Real a, Real b, int count) {
    if (is_nan(a) || is_nan(b)) return {0, count};
    const auto clamp = [count](Real at) {
      return at > 0 ? at < static_cast<Real>(count) ? static_cast<int>(at) : count : 0;
    };
    return {clamp(lesser(a, b)), clamp(greater(a, b) + 1)};
  }

  // Of `count` equal parts that begin at `origin`, those in which a sample could read the pixel.
  TORCHOPS_INLINE Span near(int pixel, Real origin, Real parts_per_pixel, int count) const {
    // A sample in [-1, 0] moves to 0, and so reads pixel 1 too.
    const auto low = static_cast<Real>(pixel > 1 ? pixel - 1 : -1);
    const auto high = static_cast<Real>(pixel + 1);
    return overlap((low - slack_ - origin) * parts_per_pixel,
                   (high + slack_ - origin) * parts_per_pixel, count);
  }

  int size_, bins_, samples_;  // samples in each bin
  bool fuses_;
  Real start_, bin_, bins_per_pixel_;
  Real slack_;  // how far rounding can move a sample
};

// Holds the pixels that a box reads. Rows are counted over all images.
struct alignas(16) BoxBounds {
  Span columns, rows;
};

template <typename T>
class Box {
 public:
  using Real = MathType<T>;

  Box() = default;
  TORCHOPS_INLINE Box(const RoiAlignProblem& problem, int box)
      : x_(problem, 0, roi_at(problem, box)), y_(problem, 1, roi_at(problem, box)) {}

  // False, with a fault and empty bounds, if the box names no image.
  TORCHOPS_INLINE bool find_bounds(const RoiAlignProblem& problem, int box, BoxBounds& bounds,
                                   IndexFault& fault) const {
    const Real image = widened(*roi_at(problem, box));
    if (!(image > -1 && image < static_cast<Real>(problem.images))) {
      const int64_t value =
          std::fabs(image) < Real{0x1p62} ? static_cast<int64_t>(image) : INT64_MIN;
      fault = {fault.op, FaultKind::Index, value, int64_t{box} * kRoiWidth, 0, problem.images};
      bounds = {};
      return false;
    }
    const int top = static_cast<int>(image) * problem.sizes[1];
    const Span rows = y_.pixels();
    bounds = {x_.pixels(), {top + rows.begin, top + rows.end}};
    return true;
  }

  TORCHOPS_INLINE const BoxAxis<T>& across() const { return x_; }
  TORCHOPS_INLINE const BoxAxis<T>& down() const { return y_; }

  TORCHOPS_INLINE Real weight_of(Real y_weight, Real x_weight) const {
    const Real samples = static_cast<Real>(x_.samples()) * static_cast<Real>(y_.samples());
    return y_weight * x_weight / samples;
  }

  // Calls visit(bin, weight) for each bin that reads the pixel.
  template <typename Visitor>
  TORCHOPS_INLINE void for_each_reader(int x, int y, int bins_per_row, Visitor&& visit) const {
    const Span rows = y_.bins_near(y);
    const Span columns = x_.bins_near(x);
    for (int row = rows.begin; row < rows.end; ++row) {
      Real y_weight;
      if (!y_.weight_of(row, y, y_weight)) continue;
      for (int column = columns.begin; column < columns.end; ++column) {
        Real x_weight;
        if (!x_.weight_of(column, x, x_weight)) continue;
        visit(row * bins_per_row + column, weight_of(y_weight, x_weight));
      }
    }
  }

 private:
  static constexpr int kRoiWidth = 5;

  TORCHOPS_INLINE static const T* roi_at(const RoiAlignProblem& problem, int box) {
    return static_cast<const T*>(problem.rois) + int64_t{box} * kRoiWidth;
  }

  BoxAxis<T> x_, y_;
};

}  // namespace torchops::sample
