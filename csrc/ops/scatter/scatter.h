// The scatter family, for other C++ code. `op` is always a static string that names the caller in
// errors.
#pragma once

#include <string_view>

#include "core/problem/scatter.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

struct ScatterOptions {
  const char* op = "";
  ScatterReduce reduce = ScatterReduce::Sum;
  bool include_self = true;
};

// One of sum, mean, prod, amax, amin and set; raises on any other name.
ScatterReduce parse_scatter_reduce(const char* op, std::string_view name);

// These plan a problem, allocate its scratch and launch it on `device`; under torchops.explain they
// only record the plan. A bad index raises at once on the CPU and is recorded on CUDA.

void run_scatter(const ScatterProblem& problem, at::Device device);
void run_take(const TakeProblem& problem, at::Device device);

// Kernels, for CPU and CUDA tensors below autograd. They check their arguments as the PyTorch
// function of the same name does. `out` is `self` itself for an in-place call, undefined for a new
// tensor, or else a tensor of self's shape. They return `out`.

at::Tensor scatter_out(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                       const at::Tensor& src, const ScatterOptions& options, const at::Tensor& out);

// `index` has at most one dim and selects slices: index_reduce, or index_copy with Set.
at::Tensor index_scatter_out(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                             const at::Tensor& source, const ScatterOptions& options,
                             const at::Tensor& out);

// index_scatter_out along dim 0 of `rows` rows of zeros, for a real `source` with one row for each
// element of the vector `index`. The caller has checked that, and the devices. Unless `source` is
// empty or a strided matrix, it saves the launch that would write the zeros.
at::Tensor index_scatter_onto_zeros(int64_t rows, const at::Tensor& index, const at::Tensor& source,
                                    const ScatterOptions& options);

at::Tensor index_add_out(const char* op, const at::Tensor& self, int64_t dim,
                         const at::Tensor& index, const at::Tensor& source, const at::Scalar& alpha,
                         const at::Tensor& out);

using OptionalIndices = c10::List<std::optional<at::Tensor>>;

at::Tensor index_put_out(const char* op, const at::Tensor& self, const OptionalIndices& indices,
                         const at::Tensor& values, bool accumulate, const at::Tensor& out);

// ArgMax or ArgMin. Returns new values and int64 positions, both of self's shape. A position is
// the winner's along `dim`, or index.size(dim) where `self` wins or the slot has no update.
std::tuple<at::Tensor, at::Tensor> scatter_with_positions(const at::Tensor& self, int64_t dim,
                                                          const at::Tensor& index,
                                                          const at::Tensor& src,
                                                          const ScatterOptions& options);

// Operators, through the dispatcher: differentiable, and fit for fake tensors and vmap.

// detops::_scatter(self, dim, index, src, reduce, include_self, op)
at::Tensor scatter(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                   const at::Tensor& src, const ScatterOptions& options);

// detops::_take(table, dim, index, op): torch.gather, but it survives a bad index and its
// gradient is an exact sum.
at::Tensor take(const char* op, const at::Tensor& table, int64_t dim, const at::Tensor& index);

// detops::_rescale: values / counts, rounded once, for floating-point or complex values. `counts`
// is int32 or int64 and broadcasts to `values`.
at::Tensor divide_by_counts(const at::Tensor& values, const at::Tensor& counts);

// A copy of an operator's name argument that is never freed, so that it can serve as `op`.
const char* static_name(std::string_view name);

}  // namespace torchops::ops
