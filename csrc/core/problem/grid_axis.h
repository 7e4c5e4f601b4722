// The pixels that one coordinate of a grid_sample reads, and their weights.
//
// A gradient must go to the pixel that the forward pass read, also at a tie and on the edge of a
// cell. So a position is rounded, step by step, as PyTorch's forward kernel rounds it. The weights
// come from the position by one formula.
#pragma once

#include "core/problem/sample_steps.h"

namespace torchops::sample {

enum class ForwardKernel : uint8_t { Cuda, Cpu2d, Cpu3d };

template <typename Real>
struct Position {
  Real at;
  Real direction;  // its derivative by the position before padding: 1, -1 or 0
};

// Folds `distance`, which is not negative, into [0, span].
template <typename Step, ForwardKernel kForward, typename Real>
TORCHOPS_OUTLINE Position<Real> fold(Real distance, Real span, bool fuses) {
  if constexpr (kForward == ForwardKernel::Cpu2d) {
    const Real period = 2 * span;
    const Real periods = std::trunc(step<Step>(distance / period));
    const Real rising = multiply_add<Step>(-periods, period, distance, fuses);
    const Real falling = step<Step>(period - rising);
    return rising > falling ? Position<Real>{falling, -1} : Position<Real>{rising, 1};
  } else {
    const Real rest = std::fmod(distance, span);
    const Real flips = std::floor(step<Step>(distance / span));
    // PyTorch counts the flips in an int, which overflows to an odd number only on CUDA.
    const bool is_odd =
        flips < Real{0x1p31} ? (static_cast<int>(flips) & 1) != 0 : kForward == ForwardKernel::Cuda;
    return is_odd ? Position<Real>{step<Step>(span - rest), -1} : Position<Real>{rest, 1};
  }
}

// A tap whose pixel is outside the image reads zero.
template <typename Real, int kTaps>
struct AxisTaps {
  int pixels[kTaps];
  Real weights[kTaps];
  Real slopes[kTaps];  // the derivatives of the weights by the position
  Real scale;          // the derivative of the position by the coordinate

  // False if no tap reads `pixel`. Padding can put several cubic taps on it, whose weights add.
  TORCHOPS_INLINE bool weight_of(int pixel, Real& weight) const {
    bool reads = false;
    weight = 0;
    TORCHOPS_EACH_TAP
    for (int k = 0; k < kTaps; ++k) {
      if (pixels[k] != pixel) continue;
      weight = kTaps > 2 && reads ? weight + weights[k] : weights[k];
      reads = true;
    }
    return reads;
  }

  // The first of kTaps adjacent pixels that hold every tap inside the image, or -1 if none is.
  TORCHOPS_INLINE int first_pixel(int size) const {
    int first = size;
    TORCHOPS_EACH_TAP
    for (const int pixel : pixels) {
      if (pixel >= 0) first = lesser(first, pixel);
    }
    if (first == size) return -1;
    // Reflection can part the taps of a position too large to have a fraction. The second tap then
    // has all the weight.
    return kTaps > 2 ? greater(first, pixels[1] - 2) : first;
  }
};

// Step is the type in which the forward kernel computes.
template <typename Step, ForwardKernel kForward>
class GridAxis {
 public:
  using Real = MathType<Step>;

  GridAxis() = default;
  GridAxis(const GridSampleProblem& problem, int axis)
      : size_(problem.sizes[axis]),
        span_(static_cast<Real>(size_ - (problem.align_corners ? 1 : 0))),
        last_(static_cast<Real>(size_ - 1)),
        start_(problem.align_corners ? 0 : Real{-0.5}),
        scale_(step<Step>(span_) / 2),
        padding_(problem.padding),
        is_nearest_(problem.mode == SampleMode::Nearest),
        fuses_(problem.fuses) {}

  // Two taps for Linear and Nearest, four for Cubic.
  template <int kTaps>
  TORCHOPS_INLINE AxisTaps<Real, kTaps> taps(Real coordinate) const {
    const Real position = multiply_add<Step>(step<Step>(coordinate + 1), scale_, start_, fuses_);
    if constexpr (kTaps == 2) {
      return linear_taps(pad<Step>(position));
    } else {
      return cubic_taps(position);
    }
  }

 private:
  // For a whole number. NaN, and anything too far away to count, has all its taps outside.
  TORCHOPS_INLINE static int pixel_at(Real position) {
    return std::fabs(position) <= Real{kMaxSamplePositions} ? static_cast<int>(position) : -4;
  }

  template <typename Rounding>
  TORCHOPS_INLINE Position<Real> pad(Real at) const {
    if (padding_ == SamplePadding::Zeros) return {at, 1};
    Position<Real> position{at, 1};
    if (padding_ == SamplePadding::Reflection) {
      const Real span = step<Rounding>(span_);
      const Real offset = step<Rounding>(at - start_);
      position.at = std::fabs(offset);
      if (!(position.at < span)) position = fold<Rounding, kForward>(position.at, span, fuses_);
      position.at = step<Rounding>(position.at + start_);
      if (offset < 0) position.direction = -position.direction;
    }
    const Real last = step<Rounding>(last_);
    if (position.at > 0 && position.at < last) return position;
    // The kernels differ in where they put a NaN.
    const bool is_last = kForward == ForwardKernel::Cpu3d ? !(position.at <= 0) : position.at > 0;
    return {is_last ? last : 0, 0};
  }

  TORCHOPS_INLINE AxisTaps<Real, 2> linear_taps(Position<Real> position) const {
    if (is_nearest_) return {{pixel_at(std::rint(position.at)), -1}, {1, 0}, {-1, 1}, 0};
    const Real below = std::floor(position.at);
    const int pixel = pixel_at(below);
    const Real fraction = position.at - below;
    return {{pixel, pixel + 1}, {1 - fraction, fraction}, {-1, 1}, position.direction * scale_};
  }

  // Keys's cubic convolution, with a = -0.75. Each tap is padded, and not the position.
  TORCHOPS_INLINE AxisTaps<Real, 4> cubic_taps(Real position) const {
    const Real below = std::floor(position);
    const Real fraction = position - below;
    const bool is_padded = padding_ != SamplePadding::Zeros && !(below >= 1 && below + 2 <= last_);
    const Real distances[] = {fraction + 1, fraction, 1 - fraction, 2 - fraction};
    AxisTaps<Real, 4> taps;
    taps.scale = scale_;
    TORCHOPS_EACH_TAP
    for (int k = 0; k < 4; ++k) {
      taps.pixels[k] =
          is_padded ? padded_pixel(below + static_cast<Real>(k - 1)) : pixel_at(below) + k - 1;
      const Real d = distances[k];
      const bool is_inner = k == 1 || k == 2;
      taps.weights[k] = is_inner ? (Real{1.25} * d - Real{2.25}) * d * d + 1
                                 : ((Real{-0.75} * d + Real{3.75}) * d - 6) * d + 3;
      const Real slope =
          is_inner ? (Real{3.75} * d - Real{4.5}) * d : (Real{-2.25} * d + Real{7.5}) * d - 6;
      taps.slopes[k] = k < 2 ? slope : -slope;
    }
    return taps;
  }

  TORCHOPS_OUTLINE int padded_pixel(Real tap) const {
    return lesser(static_cast<int>(pad<Real>(tap).at), size_ - 1);
  }

  int size_;
  Real span_, last_;  // the length that [-1, 1] covers; the last pixel
  Real start_, scale_;
  SamplePadding padding_;
  bool is_nearest_, fuses_;
};

}  // namespace torchops::sample
