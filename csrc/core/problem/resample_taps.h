// The taps of the separable image operators: along one axis, which input pixels an output of the
// forward pass reads, and with what weights. One formula serves host and device.
//
// W is the type of coordinates, weights and terms: double for float64, and otherwise float.
#pragma once

#include <cmath>

#include "core/numeric/portable.h"

namespace torchops::resample {

enum class Rule : uint8_t {
  Linear,
  Cubic,
  AntialiasedLinear,
  AntialiasedCubic,
  Replicate,
  Reflect,
  Pool,
  AdaptivePool,
};

// The default is an axis that the operator does not have.
struct Axis {
  Rule rule = Rule::Replicate;
  int inputs = 1, outputs = 1;

  // Resizing.
  double scale = 1;  // input pixels per output, already rounded to W
  bool align_corners = false;
  bool follows_cpu = false;  // or else CUDA, where PyTorch's forward kernels round differently

  // Padding and pools.
  int64_t padding = 0;  // before the first pixel; negative to crop
  int64_t kernel = 1, stride = 1;
  bool counts_padding = false;
  int64_t divisor = 0;  // if not 0, it stands for the size of every window
};

// The input pixels that one output reads. Neither end decreases from one output to the next.
struct Window {
  int64_t first, last;
};

// The outputs that read one input pixel. Only a reflection's are not consecutive.
struct alignas(16) Readers {
  int first, count, step, third_shift;

  TORCHOPS_INLINE int operator[](int i) const { return first + i * step + (i >> 1) * third_shift; }

  TORCHOPS_INLINE bool operator==(const Readers& other) const {
    return first == other.first && count == other.count && step == other.step &&
           third_shift == other.third_shift;
  }
};

TORCHOPS_INLINE int64_t clamp_to_axis(const Axis& axis, int64_t pixel) {
  return lesser<int64_t>(greater<int64_t>(pixel, 0), axis.inputs - 1);
}

// Rounds toward zero. A scale may be any number, so the coordinate is first brought into range.
template <typename W>
TORCHOPS_INLINE int64_t truncate(W coordinate) {
  constexpr W kLimit = 0x1p32;
  return static_cast<int64_t>(coordinate > -kLimit ? lesser(coordinate, kLimit) : -kLimit);
}

// Linear and cubic interpolation around the coordinate `cell + fraction`.
template <typename W>
struct Interpolation {
  int64_t cell;
  W fraction;
  bool is_cubic;

  TORCHOPS_INLINE Interpolation(const Axis& axis, int output) : is_cubic(axis.rule == Rule::Cubic) {
    const auto scale = static_cast<W>(axis.scale);
    const auto place = static_cast<W>(output);
    // Fused, as in PyTorch's forward kernels. Rounding twice would move far pixels' weights.
    W coordinate = axis.align_corners ? scale * place : std::fma(scale, place + W{0.5}, W{-0.5});
    if (!is_cubic) coordinate = greater(coordinate, W{0});
    // The CPU's forward pass floors even a float64 coordinate as a float.
    const W floored = axis.follows_cpu ? static_cast<float>(coordinate) : coordinate;
    cell = lesser<int64_t>(truncate(std::floor(floored)), axis.inputs - 1);
    fraction = lesser(greater(coordinate - static_cast<W>(cell), W{0}), W{1});
  }

  // The taps may lie beyond the image, where they read its edge.
  TORCHOPS_INLINE Window taps() const {
    return is_cubic ? Window{cell - 1, cell + 2} : Window{cell, cell + 1};
  }

  // Keys' cubic kernel, with a = -0.75.
  TORCHOPS_INLINE W weight(int64_t tap) const {
    if (!is_cubic) return tap == cell ? 1 - fraction : fraction;
    const W near = tap <= cell ? fraction : 1 - fraction;
    if (tap == cell || tap == cell + 1) return (W{1.25} * near - W{2.25}) * near * near + 1;
    const W far = near + 1;
    return ((W{-0.75} * far + W{3.75}) * far - 6) * far + 3;
  }
};

// Pillow's filters, which widen with the scale when an image shrinks.
template <typename W>
struct Antialiasing {
  Window window;
  int64_t max_taps;  // of any output
  W first_offset;    // of the window's first pixel from its center
  W shrink;
  bool is_cubic;

  TORCHOPS_INLINE Antialiasing(const Axis& axis, int output)
      : is_cubic(axis.rule == Rule::AntialiasedCubic) {
    const auto scale = static_cast<W>(axis.scale);
    const W place = static_cast<W>(output) + W{0.5};
    const W center = scale * place;
    const W support = greater(scale, W{1}) * (is_cubic ? W{2} : W{1});
    max_taps = 2 * truncate(std::ceil(support)) + 1;
    const int64_t first = greater<int64_t>(truncate(center - support + W{0.5}), 0);
    const int64_t end = lesser<int64_t>(truncate(center + support + W{0.5}), axis.inputs);
    window = {first, lesser(end, first + max_taps) - 1};
    const auto start = static_cast<W>(first);
    first_offset = axis.follows_cpu ? start - center : std::fma(-scale, place, start);
    shrink = scale >= 1 ? 1 / scale : W{1};
  }

  // Before the weights of a window are scaled to total one. The cubic kernel has a = -0.5.
  TORCHOPS_INLINE W weight(int64_t pixel) const {
    const W x = std::fabs((static_cast<W>(pixel - window.first) + first_offset + W{0.5}) * shrink);
    if (!is_cubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return (W{1.5} * x - W{2.5}) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * W{-0.5} : 0;
  }
};

// For every rule but Reflect.
template <typename W>
TORCHOPS_INLINE Window window_of(const Axis& axis, int output) {
  switch (axis.rule) {
    case Rule::Linear:
    case Rule::Cubic: {
      const Window taps = Interpolation<W>(axis, output).taps();
      return {clamp_to_axis(axis, taps.first), clamp_to_axis(axis, taps.last)};
    }
    case Rule::AntialiasedLinear:
    case Rule::AntialiasedCubic:
      return Antialiasing<W>(axis, output).window;
    case Rule::Pool: {
      const int64_t start = output * axis.stride - axis.padding;
      return {greater<int64_t>(start, 0), lesser<int64_t>(start + axis.kernel, axis.inputs) - 1};
    }
    case Rule::AdaptivePool: {
      const int64_t start = int64_t{output} * axis.inputs;
      return {start / axis.outputs, (start + axis.inputs - 1) / axis.outputs};
    }
    default: {
      const int64_t pixel = clamp_to_axis(axis, output - axis.padding);
      return {pixel, pixel};
    }
  }
}

// The most weights that one output has. A pool's window has one for all its pixels.
template <typename W>
TORCHOPS_INLINE int64_t weights_per_output(const Axis& axis) {
  switch (axis.rule) {
    case Rule::Linear:
      return 2;
    case Rule::Cubic:
      return 4;
    case Rule::AntialiasedLinear:
    case Rule::AntialiasedCubic:
      return lesser<int64_t>(Antialiasing<W>(axis, 0).max_taps, axis.inputs);
    default:
      return 1;
  }
}

// What an average over this output's window divides by, along one axis.
template <typename W>
TORCHOPS_INLINE int64_t window_size(const Axis& axis, int output) {
  if (axis.divisor != 0) return axis.divisor;
  if (axis.counts_padding) {
    return lesser(axis.kernel, axis.inputs + 2 * axis.padding - output * axis.stride);
  }
  const Window window = window_of<W>(axis, output);
  return window.last - window.first + 1;
}

// Writes one output's weight for each pixel that it reads to weights[pixel & mask]. For a pool,
// that is the size of its window. Taps that read one pixel, at an edge, become one weight.
template <typename W>
TORCHOPS_INLINE void write_weights(const Axis& axis, int output, W* weights, int mask) {
  switch (axis.rule) {
    case Rule::Linear:
    case Rule::Cubic: {
      const Interpolation<W> formula(axis, output);
      const Window taps = formula.taps();
      W weight = 0;
      for (int64_t tap = taps.first; tap <= taps.last; ++tap) {
        const int64_t pixel = clamp_to_axis(axis, tap);
        if (pixel != clamp_to_axis(axis, tap - 1)) weight = 0;
        weight += formula.weight(tap);
        weights[pixel & mask] = weight;
      }
      return;
    }
    case Rule::AntialiasedLinear:
    case Rule::AntialiasedCubic: {
      const Antialiasing<W> formula(axis, output);
      const auto [first, last] = formula.window;
      W total = 0;
      for (int64_t pixel = first; pixel <= last; ++pixel) total += formula.weight(pixel);
      for (int64_t pixel = first; pixel <= last; ++pixel) {
        weights[pixel & mask] = formula.weight(pixel) / (total != 0 ? total : 1);
      }
      return;
    }
    case Rule::Pool:
    case Rule::AdaptivePool:
      weights[0] = static_cast<W>(window_size<W>(axis, output));
      return;
    default:
      weights[0] = 1;
  }
}

// The first number in [0, count) for which a test holds that stays true from there on, or else
// `count`. The steps away from `guess` double, so a good guess needs few tests.
template <typename Test>
TORCHOPS_INLINE int first_where(int count, int guess, Test holds) {
  int64_t low = 0;
  int64_t high = count;
  int64_t probe = guess;
  for (int64_t step = 1; low < high; step = lesser<int64_t>(2 * step, count)) {
    if (probe < low || probe >= high) probe = (low + high) / 2;
    if (holds(static_cast<int>(probe))) {
      high = probe;
      probe -= step;
    } else {
      low = probe + 1;
      probe += step;
    }
  }
  return static_cast<int>(low);
}

// A pixel is read where it lies, and in the mirror on either side. An edge is not mirrored.
TORCHOPS_INLINE Readers reflected_readers(const Axis& axis, int pixel) {
  const int64_t edge = axis.inputs - 1;
  const int64_t images[] = {pixel > 0 ? axis.padding - pixel : -1, axis.padding + pixel,
                            pixel < edge ? axis.padding + 2 * edge - pixel : -1};
  Readers readers{};
  for (const int64_t image : images) {
    if (image < 0 || image >= axis.outputs) continue;
    const auto output = static_cast<int>(image);
    if (readers.count == 0) readers.first = output;
    if (readers.count == 1) readers.step = output - readers.first;
    if (readers.count == 2) readers.third_shift = output - readers[2];
    ++readers.count;
  }
  return readers;
}

template <typename W>
TORCHOPS_INLINE Readers readers_of(const Axis& axis, int pixel) {
  if (axis.rule == Rule::Reflect) return reflected_readers(axis, pixel);
  const auto guess = static_cast<int>(int64_t{pixel} * axis.outputs / axis.inputs);
  const int first = first_where(
      axis.outputs, guess, [&](int output) { return window_of<W>(axis, output).last >= pixel; });
  const int end = first_where(axis.outputs, first,
                              [&](int output) { return window_of<W>(axis, output).first > pixel; });
  return {first, greater(end - first, 0), 1, 0};
}

}  // namespace torchops::resample
