// Assignments, straight from the caller's tensors with any strides. The last update wins.
//
// The arguments have been checked and `dim` is wrapped. `out` has the shape of `self`, and may
// share memory with any input. Each function returns false, having done nothing, for a call that it
// leaves to the scatter strategies: empty, with a lazy conjugate or negation, beyond the limits of
// an AssignProblem, without room for scratch, with wide rows on the CPU, or with one of those
// strategies forced.
#pragma once

#include "ops/scatter/index_selection.h"

namespace torchops::ops {

// scatter and index_copy
bool try_assign_elements(const char* op, const at::Tensor& out, const at::Tensor& self, int64_t dim,
                         const at::Tensor& index, const at::Tensor& src);

// scatter with a number, which the type of `self` must be able to hold
bool try_assign_value(const char* op, const at::Tensor& out, const at::Tensor& self, int64_t dim,
                      const at::Tensor& index, const at::Scalar& value);

// index_put, with integer indices on the device. `values` may be a 0-d tensor on the CPU.
bool try_assign_indexed(const at::Tensor& out, const at::Tensor& self, const IndexedDims& indexed,
                        const at::Tensor& values);

}  // namespace torchops::ops
