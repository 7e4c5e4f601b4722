#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace torchops::ops {

// An Autograd kernel whose backward pass raises. Without one, PyTorch only warns, and the gradient
// is silently missing.
inline torch::CppFunction without_derivative() {
  return torch::autograd::autogradNotImplementedFallback();
}

}  // namespace torchops::ops
