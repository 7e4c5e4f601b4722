// The PyTorch headers that the operators use, and the only place for differences between versions.
#pragma once

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>
#include <torch/version.h>

#include <memory>
#include <utility>

namespace torchops::ops {

using NodePointer = decltype(torch::autograd::Edge::function);

// Newer versions count a node's references in the node, and have no deleteNode.
template <typename Derived, typename... Arguments>
NodePointer make_autograd_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Derived>) {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Derived>(new Derived(std::forward<Arguments>(arguments)...),
                                    [](auto* node) { deleteNode(node); });
  }
}

// Runs the user's torch.autograd.graph.node_creation_hook, which 2.14 added. Call it on a result's
// grad_fn once everything is saved.
inline void announce_autograd_node([[maybe_unused]] const NodePointer& node) {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  if (node) torch::autograd::fire_node_creation_hooks(node);
#endif
}

}  // namespace torchops::ops
