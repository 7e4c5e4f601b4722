// Tensors as the operands of a scatter along dim 0.
#pragma once

#include "core/problem/scatter.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/int_arrays.h"

namespace torchops::ops {

inline IntArray optional_int_array(const at::Tensor& tensor) {
  return tensor.defined() ? int_array(tensor) : IntArray{};
}

// `values` is a vector, or undefined where only the sizes matter.
inline ScatterIndex flat_index(const at::Tensor& values, int64_t length, int64_t slots) {
  return {.values = optional_int_array(values),
          .length = length,
          .length_stride = values.defined() ? values.stride(0) : 1,
          .slots = slots};
}

// A tensor of shape (rows, ...) as a matrix; a copy if its other dims do not fold into one.
class RowMatrix {
 public:
  // With `as_real`, each complex number is two columns.
  RowMatrix(const at::Tensor& tensor, bool as_real) : tensor_(tensor) {
    if (!tensor.defined()) return;
    if (as_real && tensor.is_complex()) tensor_ = at::view_as_real(tensor);
    if (tensor_.dim() > 2) tensor_ = tensor_.flatten(1);
  }

  int64_t width() const { return tensor_.dim() == 1 ? 1 : tensor_.size(1); }
  DType dtype(const char* op) const { return dtype_of(op, tensor_.scalar_type()); }

  Rows rows() const {
    if (!tensor_.defined()) return {};
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): kernels only read it
    return {const_cast<void*>(tensor_.const_data_ptr()), tensor_.stride(0),
            width() == 1 ? 1 : tensor_.stride(1)};
  }

 private:
  at::Tensor tensor_;
};

}  // namespace torchops::ops
