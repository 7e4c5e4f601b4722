// What an Autograd-key kernel needs. Like PyTorch's generated kernels, ours build a private
// autograd Node, because the public torch::autograd::Function has no forward mode and throws under
// torch.func. The pattern:
//
//   History history("ScaleBackward", scale_backward, input);
//   at::Tensor result = below_autograd(scale_operator(), keys, input, factor);
//   if (history) {
//     history.attach(result);
//     history.save(factor);
//   }
//   if (has_tangent(input)) set_tangent(result, tangent(input) * factor);
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <exception>
#include <vector>

#include "ops/compat/torch.h"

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

// What a backward formula can read, in the order in which it was saved.
struct Saved {
  std::vector<at::Tensor> tensors;
  std::vector<c10::SymInt> numbers;
  std::vector<bool> needs_gradient;  // for each input

  // A dim, flag or enumerator.
  template <typename T = int64_t>
  T constant(size_t i) const {
    return static_cast<T>(numbers[i].guard_int(__FILE__, __LINE__));
  }

  // The numbers from `first` on.
  c10::SymIntArrayRef sizes(size_t first) const {
    return c10::SymIntArrayRef(numbers).slice(first);
  }
};

// Returns one gradient for each input, undefined where none is needed. `grad` is defined. Written
// with differentiable operators, it also gives the higher derivatives.
using BackwardFormula = std::vector<at::Tensor> (*)(const at::Tensor& grad, const Saved& saved);

// The graph node of one call that has one differentiable result. If no input needs a gradient, it
// allocates nothing and converts to false, and no other member may be called. An input may be an
// undefined or optional tensor.
class History {
 public:
  // `name` is a static string that no other formula uses.
  template <typename... Inputs>
  History(const char* name, BackwardFormula formula, const Inputs&... inputs) {
    if (torch::autograd::compute_requires_grad(inputs...)) {
      start(name, formula, torch::autograd::collect_next_edges(inputs...));
    }
  }

  History(const History&) = delete;
  History& operator=(const History&) = delete;

  // Only now is everything saved, so the user's hooks, which may throw, run here.
  ~History() noexcept(false) {  // NOLINT(bugprone-unsafe-to-allow-exceptions)
    if (attached_ && std::uncaught_exceptions() == 0) announce_autograd_node(attached_);
  }

  explicit operator bool() const { return node_ != nullptr; }

  void attach(const at::Tensor& result);
  // For an in-place call, instead of attach().
  void rebase(const at::Tensor& self);

  // An input, or an output without a gradient. May be undefined.
  void save(const at::Tensor& tensor);
  // After attach() or rebase().
  void save_result(const at::Tensor& result);
  void save_numbers(c10::SymIntArrayRef numbers);

 private:
  void start(const char* name, BackwardFormula formula, torch::autograd::edge_list inputs);

  NodePointer node_;
  NodePointer attached_;  // node_, or the node that wraps it for a view's base
};

// Keep the result in a static. `Signature` is that of the operator's kernels.
template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

// Continues the dispatch of a functional operator from its Autograd kernel.
template <typename Result, typename... Parameters>
Result below_autograd(const c10::TypedOperatorHandle<Result(Parameters...)>& op,
                      c10::DispatchKeySet keys, std::type_identity_t<Parameters>... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_autograd_keyset, std::forward<Parameters>(arguments)...);
}

// Whether grad mode is on and any of the tensors requires a gradient.
template <typename... Tensors>
bool needs_history(const Tensors&... tensors) {
  return torch::autograd::compute_requires_grad(tensors...);
}

// Raises PyTorch's error if autograd forbids overwriting `self`, such as a leaf that needs a
// gradient.
inline void check_may_overwrite(const at::Tensor& self, const at::Tensor& source) {
  torch::autograd::check_inplace(self, needs_history(self, source));
}

// For the ADInplaceOrView kernel of an in-place operator: lets autograd notice that a tensor it
// saved has been overwritten.
inline void mark_modified(const at::Tensor& self) { torch::autograd::increment_version(self); }

// Forward mode. Tangent formulas read primal() values, or they would recurse.

template <typename... Tensors>
bool has_tangent(const Tensors&... tensors) {
  return ((tensors.defined() && tensors._fw_grad(/*level=*/0).defined()) || ...);
}

inline at::Tensor primal(const at::Tensor& tensor) { return tensor._fw_primal(/*level=*/0); }

// Zeros if the tensor has none.
at::Tensor tangent(const at::Tensor& tensor);

inline void set_tangent(const at::Tensor& result, const at::Tensor& value) {
  result._set_fw_grad(value, /*level=*/0, /*is_inplace_op=*/false);
}

// For an in-place call, instead of set_tangent().
void update_tangent(const at::Tensor& self, const at::Tensor& value);

}  // namespace torchops::ops
