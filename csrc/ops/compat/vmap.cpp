// The only file that includes functorch's headers, and so the only one that the build gives the
// stand-in for nlohmann/json.hpp.
#include "ops/compat/vmap.h"

#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>

namespace torchops::ops {

VmapLevel::VmapLevel() {
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "torchops: a batched tensor has escaped from its vmap");
  level_ = layer->layerId();
  // A tensor that escaped from its vmap can arrive under a transform that has no batch size.
  if (layer->key() == at::functorch::TransformType::Vmap) batch_size_ = layer->batchSize();
}

at::Tensor VmapLevel::unwrap(const at::Tensor& tensor) const {
  const auto [value, batch_dim] = at::functorch::unwrapTensorAtLevel(tensor, level_);
  if (batch_dim) return value.movedim(*batch_dim, 0);
  c10::SymDimVector sizes{batch_size_};
  sizes.append(value.sym_sizes().begin(), value.sym_sizes().end());
  return value.expand_symint(sizes);
}

at::Tensor VmapLevel::wrap(const at::Tensor& batch) const {
  return at::functorch::makeBatched(batch, 0, level_);
}

bool VmapLevel::is_batched(const at::Tensor& tensor) const {
  return at::functorch::isBatchedAtLevel(tensor, level_);
}

bool VmapLevel::is_batched(const std::optional<at::Tensor>& tensor) const {
  return at::functorch::isBatchedAtLevel(tensor, level_);
}

bool VmapLevel::is_batched(const c10::List<std::optional<at::Tensor>>& tensors) const {
  return at::functorch::isBatchedAtLevel(tensors, level_);
}

bool VmapLevel::is_batched(at::TensorList tensors) const {
  return at::functorch::isBatchedAtLevel(at::ITensorListRef(tensors), level_);
}

}  // namespace torchops::ops
