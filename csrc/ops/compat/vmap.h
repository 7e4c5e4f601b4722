// What a FuncTorchBatched kernel (a vmap rule) needs. PyTorch's public way to write a rule is in
// Python alone, so vmap.cpp uses functorch's own helpers.
#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// The innermost vmap. While this lives, operators called on unwrapped tensors go to the
// transforms below it.
class VmapLevel {
 public:
  VmapLevel();

  // If no tensor is batched at this level, the rule passes its arguments on as they are.
  template <typename... Tensors>
  bool any_batched(const Tensors&... tensors) const {
    return (is_batched(tensors) || ...);
  }

  c10::SymInt batch_size() const { return batch_size_; }

  // With the batch as dim 0. A tensor that has no batch is expanded to it.
  at::Tensor unwrap(const at::Tensor& tensor) const;

  // The same, with a 0-d tensor as a vector of one element.
  at::Tensor unwrap_with_a_dim(const at::Tensor& tensor) const {
    return tensor.dim() == 0 ? unwrap(tensor).unsqueeze(1) : unwrap(tensor);
  }

  // The inverse of unwrap().
  at::Tensor wrap(const at::Tensor& batch) const;

 private:
  bool is_batched(const at::Tensor& tensor) const;
  bool is_batched(const std::optional<at::Tensor>& tensor) const;
  bool is_batched(const c10::List<std::optional<at::Tensor>>& tensors) const;
  bool is_batched(at::TensorList tensors) const;

  c10::impl::ExcludeDispatchKeyGuard guard_{c10::DispatchKey::FuncTorchBatched};
  int64_t level_;
  c10::SymInt batch_size_;
};

}  // namespace torchops::ops
