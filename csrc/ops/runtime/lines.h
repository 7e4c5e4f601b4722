// Folds a tensor into the lines along one dim.
#pragma once

#include "core/problem/lines.h"
#include "ops/runtime/dtype.h"

namespace torchops::ops {

// For a real tensor with elements; `dim` is wrapped. Where the dims before or after `dim` do not
// fold into one, `tensor` is replaced by a contiguous copy. It must outlive the result.
inline Lines fold_lines(at::Tensor& tensor, int64_t dim) {
  Lines lines{.dtype = *find_dtype(tensor.scalar_type()), .in = tensor.const_data_ptr()};
  if (tensor.dim() == 0) return lines;
  const auto folds = [&](int64_t begin, int64_t end, int64_t& size, int64_t& stride) {
    for (int64_t d = end; d-- > begin;) {
      if (tensor.size(d) == 1) continue;
      if (size == 1) stride = tensor.stride(d);
      if (tensor.stride(d) != size * stride) return false;
      size *= tensor.size(d);
    }
    return true;
  };
  if (!folds(0, dim, lines.outer, lines.outer_stride) ||
      !folds(dim + 1, tensor.dim(), lines.inner, lines.inner_stride)) {
    tensor = tensor.contiguous();
    return fold_lines(tensor, dim);
  }
  lines.length = tensor.size(dim);
  lines.length_stride = tensor.stride(dim);
  return lines;
}

}  // namespace torchops::ops
