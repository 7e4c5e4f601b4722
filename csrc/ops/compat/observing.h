// What an observer of operators needs, since it runs above every layer of the dispatcher. PyTorch's
// public guards each turn off one layer, and none turns off Python's modes or torch.func.
#pragma once

#include <ATen/record_function.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

// While it lives, this thread's ATen calls go straight to their kernels, and nothing sees them.
class Unobserved {
 private:
  at::DisableRecordFunctionGuard no_observers_;
  c10::AutoGradMode no_gradients_{false};
  c10::impl::ForceDispatchKeyGuard no_layers_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// A subclass or a wrapper, whose operators come to the dispatcher again with the tensors inside it,
// or a tensor that has no values.
inline bool stands_for_other_tensors(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers(
      {Python, Functionalize, Batched, FuncTorchBatched, FuncTorchGradWrapper});
  return tensor.key_set().has_any(kWrappers) || tensor.is_meta();
}

}  // namespace torchops::ops
