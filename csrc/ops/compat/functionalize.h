// What the Functionalize kernel of an in-place operator needs. PyTorch generates such kernels for
// its own operators, but has no public way to write one that returns its target.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

inline bool is_functional(const at::Tensor& tensor) {
  return at::functionalization::impl::isFunctionalTensor(tensor);
}

// The wrapped value, after any pending writes through its views. A plain tensor stays as it is.
inline at::Tensor unwrap_functional(const at::Tensor& tensor) {
  if (!is_functional(tensor)) return tensor;
  at::functionalization::impl::sync(tensor);
  return at::functionalization::impl::from_functional_tensor(tensor);
}

// Makes the plain tensor `value` the contents of `self`, as its base and other views see it too.
inline void overwrite_functional(const at::Tensor& self, const at::Tensor& value) {
  at::functionalization::impl::replace_(self, value);
  at::functionalization::impl::commit_update(self);
  at::functionalization::impl::sync(self);
}

}  // namespace torchops::ops
