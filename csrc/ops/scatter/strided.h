// Describes checked CPU or CUDA tensors as a StridedScatter, which points into their memory.
//
// `out` is `self` or apart from it, and apart from the other operands. The result is empty if the
// call has no updates, or more dims or indices than a StridedScatter holds.
#pragma once

#include "core/problem/strided_scatter.h"
#include "ops/scatter/index_selection.h"

namespace torchops::ops {

using MaybeStrided = std::optional<StridedScatter>;

// Only the part of `out` that the index reaches is described. `index` is of any integer type.
MaybeStrided strided_scatter(const at::Tensor& out, const at::Tensor& self, int64_t dim,
                             const at::Tensor& index, const at::Tensor& src,
                             const ScatterOptions& options, const at::Scalar& alpha = 1);

// `dims` has no masks, and `values` broadcasts to the selection.
MaybeStrided strided_index_put(const at::Tensor& out, const at::Tensor& self,
                               const IndexedDims& dims, const at::Tensor& values,
                               const ScatterOptions& options);

MaybeStrided strided_put(const at::Tensor& self, const at::Tensor& index, const at::Tensor& source,
                         const ScatterOptions& options);

// `problem` has no computed terms.
StridedScatter strided_problem(const ScatterProblem& problem);

// Of a tensor with fewer than Strides::kMaxRank dims, in units of `scale` elements.
Strides strides_of(const at::Tensor& tensor, int64_t scale = 1);

}  // namespace torchops::ops
