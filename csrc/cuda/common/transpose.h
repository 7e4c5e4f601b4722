#pragma once

#include "core/numeric/dtype.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// out[b, r, c] = in[b, r, c], where `in` has stride 1 along r and `out` along c. Sizes are
// positive, strides are in elements, and an element has at most 8 bytes.
struct TransposeProblem {
  DType dtype;
  const void* in;
  void* out;
  int64_t batches, rows, columns;
  int64_t in_batch_stride, in_column_stride;
  int64_t out_batch_stride, out_row_stride;
};

void transpose(const TransposeProblem& problem, const Context& context);

}  // namespace torchops::cuda
