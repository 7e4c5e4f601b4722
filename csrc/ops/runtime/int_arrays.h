// int32 and int64 tensors, as kernels read them.
#pragma once

#include "core/problem/broadcast_ints.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

inline IntArray int_array(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.scalar_type() == at::kLong};
}

// `ints` broadcast to the non-empty shape `sizes`, with each element repeated `run` times. `ints`
// is replaced by the tensor that owns the result's memory, which is a copy only if it was strided.
inline BroadcastInts broadcast_ints(at::Tensor& ints, at::IntArrayRef sizes, int64_t run) {
  if (ints.sizes() != sizes || !ints.is_contiguous()) {
    ints = ints.expand(sizes);
    while (ints.dim() > 0 && (ints.size(-1) == 1 || ints.stride(-1) == 0)) {
      run *= ints.size(-1);
      ints = ints.select(-1, 0);
    }
    while (ints.dim() > 0 && (ints.size(0) == 1 || ints.stride(0) == 0)) ints = ints.select(0, 0);
    ints = ints.contiguous();
  }
  if (ints.is_neg()) ints = ints.resolve_neg();
  return {int_array(ints), run, ints.numel()};
}

}  // namespace torchops::ops
