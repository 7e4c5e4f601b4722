// detops::reduce_axis and detops::argreduce for CPU and CUDA tensors, below autograd. They check
// their arguments, and expect no lazy conjugation or negation.
#pragma once

#include "core/problem/reduce.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// Raise unless `name` is one that the operator takes.
Reduction parse_reduce_axis_name(std::string_view name);
Reduction parse_argreduce_name(std::string_view name);

// Empty `dims` means all of them. The result is contiguous, and may be the `offered` tensor.
at::Tensor reduce_axis(const at::Tensor& self, at::IntArrayRef dims, Reduction reduction,
                       bool keepdim, std::optional<at::ScalarType> dtype, double correction = 1,
                       const at::Tensor& offered = {});

// The same through the dispatcher, for the formulas of derivatives.
at::Tensor dispatch_reduce_axis(const at::Tensor& self, at::IntArrayRef dims,
                                std::string_view reduce, bool keepdim,
                                std::optional<at::ScalarType> dtype = {});

// `reduction` is ArgMax or ArgMin. Returns contiguous values and int64 indices.
std::tuple<at::Tensor, at::Tensor> argreduce(const at::Tensor& self, int64_t dim,
                                             Reduction reduction, bool keepdim,
                                             const at::Tensor& offered_values = {},
                                             const at::Tensor& offered_indices = {});

}  // namespace torchops::ops
