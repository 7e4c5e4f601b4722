// The backward passes of grid_sample and roi_align.
#pragma once

#include "core/problem/index_fault.h"
#include "core/problem/sample.h"

namespace torchops::cpu {

int64_t grid_sample_scratch_bytes(const GridSampleProblem& problem);

void grid_sample_input_gradient(const GridSampleProblem& problem, PixelGradients out);

// `out` is a contiguous (images, points, dims). The mode is not Nearest.
void grid_sample_grid_gradient(const GridSampleProblem& problem, void* out);

// False, with all of `fault` but its `op`, if a box names no image.
bool roi_align_gradient(const RoiAlignProblem& problem, PixelGradients out, IndexFault& fault);

}  // namespace torchops::cpu
