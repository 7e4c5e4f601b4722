// The backward pass of a separable image operator, turned round: each input pixel finds the outputs
// that read it in a small table for each axis, and sums their terms. "Input" and "output" are
// always those of the forward pass.
#pragma once

#include "core/numeric/wider_terms.h"
#include "core/problem/resample_taps.h"

namespace torchops::resample {

// Depth, height and width. An operator with fewer has the last ones.
inline constexpr int kAxes = 3;
// Keeps Readers' arithmetic within an int.
inline constexpr int64_t kMaxAxisSize = (1 << 30) - 1;

// How an output's gradient becomes a term of a pixel that it reads.
enum class Terms : uint8_t {
  Weighted,  // ((depth's weight × height's) × width's) × gradient
  Averaged,  // (1 / ((depth's size × height's) × width's)) × gradient
  Selected,  // the gradient, if the output's saved index names this pixel
};

struct Pixel {
  int64_t image, channel;
  int at[kAxes];
};

// Strides are in elements.
struct Images {
  void* data = nullptr;
  int64_t image_stride = 0, channel_stride = 0;
  int64_t strides[kAxes] = {};

  template <typename T>
  TORCHOPS_INLINE T* plane(const Pixel& pixel) const {
    return static_cast<T*>(data) + pixel.image * image_stride + pixel.channel * channel_stride;
  }

  TORCHOPS_INLINE int64_t offset(int z, int y, int x) const {
    return z * strides[0] + y * strides[1] + x * strides[2];
  }

  template <typename T>
  TORCHOPS_INLINE T* at(const Pixel& pixel) const {
    return plane<T>(pixel) + offset(pixel.at[0], pixel.at[1], pixel.at[2]);
  }
};

// No size is zero.
struct Problem {
  DType dtype = DType::Float32;
  Terms terms = Terms::Weighted;
  int64_t images = 1, channels = 1;
  Axis axes[kAxes];
  Images grad;     // of the outputs
  Images indices;  // int64, of the outputs; only for Selected
  Images result;   // of the inputs

  // Whether to take the channels of a pixel together.
  bool channels_last() const { return channels > 1 && grad.channel_stride == 1; }
};

struct AxisTable {
  Readers* readers;  // for each input pixel
  void* weights;     // for each output, mask + 1 of them
  int mask;          // one less than a power of two, so that a window's pixels differ under it

  template <typename W, typename Offset = int64_t>
  TORCHOPS_INLINE W weight(int output, int pixel) const {
    return static_cast<const W*>(weights)[Offset{output} * (mask + 1) + (pixel & mask)];
  }

  // Whether a pixel has the terms of the one before it, as most in a pool's window do.
  TORCHOPS_INLINE bool repeats_terms(int pixel) const {
    return mask == 0 && pixel > 0 && readers[pixel] == readers[pixel - 1];
  }

  // Fills the table, if called for every `i` below the greater of the axis's sizes.
  template <typename W>
  TORCHOPS_INLINE void fill(const Axis& axis, int i) const {
    if (i < axis.inputs) readers[i] = readers_of<W>(axis, i);
    if (i < axis.outputs)
      write_weights(axis, i, static_cast<W*>(weights) + int64_t{i} * (mask + 1), mask);
  }
};

// A problem with its tables, for weighted or averaged terms.
struct Job : Problem {
  AxisTable tables[kAxes];
};

int64_t table_bytes(const Problem& problem);

// Lays out the tables in `memory`, which is aligned to 16 bytes, and leaves them to be filled.
Job place_tables(const Problem& problem, void* memory);

// How many outputs read a typical input pixel along this axis; at least one.
int64_t typical_readers(const Axis& axis);

// The size of parts of `size` that are about equal, and at most `limit` or else one.
inline int64_t even_part(int64_t size, int64_t limit) {
  return ceil_div(size, ceil_div(size, greater<int64_t>(limit, 1)));
}

// `row_weight` is the product of the entries for depth and height.
template <typename W>
TORCHOPS_INLINE W tap_weight(Terms terms, W row_weight, W column_weight) {
  const W product = row_weight * column_weight;
  return terms == Terms::Averaged ? 1 / product : product;
}

// Adds a pixel's terms `first`, `first + step` and so on. This is the redo, for an unproved sum.
template <typename T>
TORCHOPS_INLINE void add_terms_exactly(const Job& job, const Pixel& pixel, int first, int step,
                                       ExactSum<MathType<T>>& sum) {
  using W = MathType<T>;
  Readers readers[kAxes];
  int64_t count = 1;
  for (int a = 0; a < kAxes; ++a) {
    readers[a] = job.tables[a].readers[pixel.at[a]];
    count *= readers[a].count;
  }
  for (int64_t term = first; term < count; term += step) {
    Pixel output = pixel;
    W weights[kAxes];
    int64_t rest = term;
    for (int a = kAxes - 1; a >= 0; --a) {
      output.at[a] = readers[a][static_cast<int>(rest % readers[a].count)];
      weights[a] = job.tables[a].weight<W>(output.at[a], pixel.at[a]);
      rest /= readers[a].count;
    }
    sum.add(tap_weight(job.terms, weights[0] * weights[1], weights[2]) *
            widened(*job.grad.at<T>(output)));
  }
}

// Consumes `sum`.
template <typename T>
TORCHOPS_INLINE T round_terms(ExactSum<MathType<T>>& sum) {
  return slot_result(sum, T{}, 1, SumRule{.include_self = false, .mean = false});
}

}  // namespace torchops::resample
