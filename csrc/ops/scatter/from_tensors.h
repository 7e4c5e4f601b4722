// Scatter and take on CPU or CUDA tensors whose arguments have been checked. `dim` is wrapped.
#pragma once

#include "ops/scatter/scatter.h"

namespace torchops::ops {

struct ScatterExtras {
  const int32_t* prior_fault = nullptr;  // as in ScatterProblem
  at::Tensor* positions = nullptr;       // for ArgMax and ArgMin; gets a new tensor
  const at::Scalar* alpha = nullptr;     // for a Sum: the terms are times_alpha(src)
};

// `out` has the shape of `self`, and is the same memory or apart from it. It is apart from `index`
// and `src`.
void scatter_into(const at::Tensor& out, const at::Tensor& self, int64_t dim,
                  const at::Tensor& index, const at::Tensor& src, const ScatterOptions& options,
                  const ScatterExtras& extras = {});

// The same for an `out` of the caller's, which may share memory with any input.
void scatter_into_shared(const at::Tensor& out, const at::Tensor& self, int64_t dim,
                         const at::Tensor& index, const at::Tensor& src,
                         const ScatterOptions& options, const ScatterExtras& extras = {});

// A new contiguous tensor of the index's shape.
at::Tensor take_from(const char* op, const at::Tensor& table, int64_t dim, const at::Tensor& index);

}  // namespace torchops::ops
