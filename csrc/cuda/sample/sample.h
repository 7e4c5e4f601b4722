// The backward passes of grid_sample and roi_align.
#pragma once

#include "cuda/common/context.h"
#include "cuda/sample/plan.h"

namespace torchops::cuda {

void grid_sample_input_gradient(const GridSampleProblem& problem, const CellsPlan& plan,
                                PixelGradients out, void* scratch, const Context& context);

// `out` is a contiguous (images, points, dims). The mode is not Nearest.
void grid_sample_grid_gradient(const GridSampleProblem& problem, void* out, const Context& context);

int64_t roi_align_scratch_bytes(const RoiAlignProblem& problem);

// `op` is a static string, for faults.
void roi_align_gradient(const char* op, const RoiAlignProblem& problem, PixelGradients out,
                        void* scratch, const Context& context);

}  // namespace torchops::cuda
