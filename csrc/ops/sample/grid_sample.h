#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// The arguments of ATen's grid_sampler_2d_backward and grid_sampler_3d_backward.
struct GridSampleCall {
  const at::Tensor& gradient;
  const at::Tensor& input;
  const at::Tensor& grid;
  int64_t dims, mode, padding;
  bool align_corners;
};

// Why the functions below cannot run the call, or null.
const char* grid_sample_objection(const GridSampleCall& call);

// Both are contiguous, as PyTorch's are.
at::Tensor grid_sample_input_gradient(const GridSampleCall& call);
at::Tensor grid_sample_grid_gradient(const GridSampleCall& call);

}  // namespace torchops::ops
