// Refuses a tensor whose storage no longer holds its elements, as after storage().resize_(0), by
// which FSDP frees a parameter. The patch checks every override's arguments, and loading the
// extension puts the same check in front of every detops operator.
#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// False for an undefined tensor. Of a sparse one, it looks at the indices and values.
bool lacks_storage(const at::Tensor& tensor);

// Also looks into lists.
bool any_lacks_storage(c10::ArrayRef<c10::IValue> arguments);

[[noreturn]] void raise_missing_storage(std::string_view op);

// For the operators that storage_checks.cpp lists as checking for themselves.
template <typename... Tensors>
void check_storage(const char* op, const Tensors&... tensors) {
  if ((lacks_storage(tensors) || ...)) raise_missing_storage(op);
}

}  // namespace torchops::ops
