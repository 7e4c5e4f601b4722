// What a FuncTorchBatched kernel (a vmap rule) needs.
#pragma once

#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

// The innermost vmap. While this lives, operators called on unwrapped tensors go to the
// transforms below it.
class VmapLevel {
 public:
  VmapLevel() : layer_(current_layer()) {}

  // If none is, the rule passes its arguments on as they are.
  template <typename... Tensors>
  bool any_batched(const Tensors&... tensors) const {
    return (at::functorch::isBatchedAtLevel(tensors, layer_.layerId()) || ...);
  }

  c10::SymInt batch_size() const { return layer_.batchSize(); }

  // With the batch as dim 0. A tensor that has no batch is expanded to it.
  at::Tensor unwrap(const at::Tensor& tensor) const {
    const auto [value, batch_dim] = at::functorch::unwrapTensorAtLevel(tensor, layer_.layerId());
    if (batch_dim) return value.movedim(*batch_dim, 0);
    c10::SymDimVector sizes{layer_.batchSize()};
    sizes.append(value.sym_sizes().begin(), value.sym_sizes().end());
    return value.expand_symint(sizes);
  }

  // The same, with a 0-d tensor as a vector of one element.
  at::Tensor unwrap_with_a_dim(const at::Tensor& tensor) const {
    return tensor.dim() == 0 ? unwrap(tensor).unsqueeze(1) : unwrap(tensor);
  }

  at::Tensor wrap(const at::Tensor& batch) const {
    return at::functorch::makeBatched(batch, 0, layer_.layerId());
  }

 private:
  static at::functorch::DynamicLayer current_layer() {
    const std::optional<at::functorch::DynamicLayer> layer =
        at::functorch::maybeCurrentDynamicLayer();
    if (layer) return *layer;
    C10_THROW_ERROR(Error, "torchops: a batched tensor has escaped from its vmap");
  }

  c10::impl::ExcludeDispatchKeyGuard guard_{c10::DispatchKey::FuncTorchBatched};
  at::functorch::DynamicLayer layer_;
};

}  // namespace torchops::ops
