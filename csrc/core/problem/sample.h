// The backward passes whose taps come from data: those of grid_sample and roi_align.
#pragma once

#include "core/numeric/dtype.h"

namespace torchops {

// Pixels and points are counted in an int, with room for the taps beside them.
inline constexpr int64_t kMaxSamplePositions = 1 << 30;

// The channels that a CUDA thread takes together.
inline constexpr int kSampleVector = 4;

// A tensor as (image, channel, position), where a position is a pixel or a sample point.
struct Planes {
  const void* data;
  int64_t image_stride, channel_stride, position_stride;
  bool has_vectors;  // each kSampleVector channels are adjacent and aligned
};

// Numbered as in ATen.
enum class SampleMode : uint8_t { Linear, Nearest, Cubic };
enum class SamplePadding : uint8_t { Zeros, Border, Reflection };

// Every count is positive. Cubic has two dims.
struct GridSampleProblem {
  DType dtype;
  SampleMode mode;
  SamplePadding padding;
  bool align_corners;
  bool fuses;  // whether the forward pass multiplies and adds in one step
  int dims;
  int sizes[3];  // of the input, in the order of a point's coordinates: x first
  int64_t images, channels;
  int pixels, points;  // of one image
  Planes grid;         // its channels are the coordinates
  Planes gradient;
  Planes input;  // read for the grid's gradient only

  // How many pixels along each axis a point reads.
  constexpr int reach() const {
    return mode == SampleMode::Nearest ? 1 : mode == SampleMode::Linear ? 2 : 4;
  }
};

// Every count is positive.
struct RoiAlignProblem {
  DType dtype;
  bool aligned;
  bool fuses;  // as above
  double spatial_scale;
  int sampling_ratio;     // 0 to let each box choose
  int sizes[2], bins[2];  // x first
  int images, boxes;
  int64_t channels;
  const void* rois;  // contiguous rows of (image, x1, y1, x2, y2)
  Planes gradient;   // a box for each image, a bin for each position
};

// Where an input's gradient goes. The channels and pixels of one image are contiguous.
struct PixelGradients {
  void* data;
  int64_t image_stride;
};

}  // namespace torchops
