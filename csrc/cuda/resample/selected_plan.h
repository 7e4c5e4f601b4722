// The tiles of selected.cu.
#pragma once

#include <optional>

#include "core/numeric/divisor.h"
#include "core/problem/plan.h"
#include "core/problem/resample.h"

namespace torchops::cuda {

// The result is dense: (planes, slices, rows, columns, inner channels). A tile has all columns. It
// has several planes only if it has all their slices, and several slices only with all their rows.
struct SelectedPlan {
  // The base of one digit of a flat number.
  struct Radix {
    int size = 1;
    Divisor divisor;
  };

  int all_planes = 1;
  int inner_channels = 1;  // all of them if they are last in the result
  Radix outer_channels;    // the others: the planes of an image
  int64_t plane_size = 1;

  // The size of a tile, and the number of tiles along each dim.
  int planes = 1, slices = 1, rows = 1;
  Radix channels;
  Radix slice_tiles, row_tiles, channel_tiles;
  int64_t tiles = 0;

  // The most outputs whose windows touch a tile, along each axis.
  Radix output_slices, output_rows, output_columns;
  // The lengths of the arrays in shared memory, as multiples of four.
  int elements = 0, outputs = 0;
  int64_t shared_bytes = 0;
};

// Empty if one row and its outputs do not fit in shared memory.
std::optional<SelectedPlan> plan_selected(const resample::Problem& problem,
                                          const DeviceLimits& limits);

}  // namespace torchops::cuda
