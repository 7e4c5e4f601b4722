// The backward passes of the separable image operators, for their overrides.
#pragma once

#include "core/problem/resample.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {

// One axis for each trailing dim of the tensors. Before those come channels, and maybe a batch.
using ResampleAxes = c10::SmallVector<resample::Axis, resample::kAxes>;

// An axis with its sizes checked, and the rest left to the caller.
resample::Axis resample_axis(const char* op, resample::Rule rule, int64_t inputs, int64_t outputs);

struct ResampleCall {
  const char* op;
  resample::Terms terms;
  ResampleAxes axes;
  at::IntArrayRef input_sizes;
  at::MemoryFormat result_format = at::MemoryFormat::Contiguous;
  bool knows_windows = true;  // if not, a saved index may be anywhere in its plane
};

// The input's gradient. Checks the shapes of `grad` and of `indices`, which only Selected needs.
at::Tensor resample_backward(const ResampleCall& call, const at::Tensor& grad,
                             const at::Tensor& indices = {});

// Scatters onto zeros of `sizes`, whose last `dims` are a plane. A position counts along the flat
// plane.
at::Tensor scatter_to_positions(const at::Tensor& values, const at::Tensor& positions, int64_t dims,
                                at::IntArrayRef sizes, at::MemoryFormat format,
                                const ScatterOptions& options);

// Channels-last if `tensor` is a batch of images with `dims` spatial dims, laid out that way.
inline at::MemoryFormat image_format(const at::Tensor& tensor, size_t dims) {
  return static_cast<size_t>(tensor.dim()) == dims + 2 ? tensor.suggest_memory_format()
                                                       : at::MemoryFormat::Contiguous;
}

}  // namespace torchops::ops
