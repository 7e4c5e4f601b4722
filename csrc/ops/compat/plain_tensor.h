// ATen's test for tensors that only an operator may look into is not in its public API.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

// Whether a composite operator may run a kernel on these itself: none is fake, batched or a
// subclass, and no dispatch mode is watching.
inline bool are_plain_tensors(at::TensorList tensors) {
  return !at::areAnyTensorSubclassLike(tensors) &&
         std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
           return (tensor.is_cpu() || tensor.is_cuda()) && !tensor.is_conj() && !tensor.is_neg() &&
                  !tensor._is_zerotensor();
         });
}

}  // namespace torchops::ops
