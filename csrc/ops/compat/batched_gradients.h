// torch.autograd.grad(is_grads_batched=True), and so jacobian(vectorize=True), still uses PyTorch's
// first vmap. Its fallback refuses an operator that takes a list of tensors, and it has no public
// way to write a rule.
#pragma once

#include <ATen/LegacyBatchedTensorImpl.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

// A kernel for DispatchKey::Batched, of a functional operator with one result and lists that are
// not batched. It calls the operator for each sample of the innermost batch.
inline void call_for_each_sample(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  int64_t level = -1;
  int64_t size = 0;
  std::vector<size_t> batched;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !at::isBatchedTensor(arguments[i].toTensor())) continue;
    batched.push_back(i);
    const at::BatchedTensorImpl* batch = at::maybeGetBatchedImpl(arguments[i].toTensor());
    if (const at::BatchDim& innermost = batch->bdims().back(); innermost.level() > level) {
      level = innermost.level();
      size = batch->value().size(innermost.dim());
    }
  }
  TORCH_CHECK(size > 0, op.schema().name(), ": expected a batch of gradients that is not empty");
  for (const size_t i : batched) {
    arguments[i] = at::_remove_batch_dim(arguments[i].toTensor(), level, size, /*out_dim=*/0);
  }
  std::vector<at::Tensor> results;
  for (int64_t sample = 0; sample < size; ++sample) {
    torch::jit::Stack call = arguments;
    for (const size_t i : batched) call[i] = arguments[i].toTensor().select(0, sample);
    op.callBoxed(call);
    results.push_back(call.back().toTensor());
  }
  stack->emplace_back(at::_add_batch_dim(at::stack(results), /*batch_dim=*/0, level));
}

}  // namespace torchops::ops
