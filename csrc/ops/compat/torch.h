// The PyTorch headers that every operator uses.
//
// This folder holds what depends on PyTorch's version or on its private API. Each file says why it
// needs that API, and tests/compat checks the behaviour that it relies on.
#pragma once

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/version.h>

#include <memory>
#include <utility>

namespace torchops::ops {

// Newer versions of PyTorch have no named tensors.
template <typename Tensor>
bool is_named(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) {
    return tensor.has_names();
  } else {
    return false;
  }
}

}  // namespace torchops::ops
