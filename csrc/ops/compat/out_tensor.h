// ATen's rule for resizing an out= tensor, with its warning, is not in its public API.
#pragma once

#include <ATen/native/Resize.h>

#include "ops/compat/torch.h"

namespace torchops::ops::patch {

// Checks an out= tensor's type and device as ATen's generated code does, and resizes it.
inline void prepare_out(const at::Tensor& out, at::IntArrayRef sizes, at::TensorOptions options) {
  TORCH_CHECK(options.dtype() == out.dtype(), "Expected out tensor to have dtype ", options.dtype(),
              ", but got ", out.dtype(), " instead");
  TORCH_CHECK(options.device() == out.device(), "Expected out tensor to have device ",
              options.device(), ", but got ", out.device(), " instead");
  at::native::resize_output(out, sizes);
}

}  // namespace torchops::ops::patch
