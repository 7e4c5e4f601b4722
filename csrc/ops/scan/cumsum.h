// detops::cumsum for CPU and CUDA tensors, below autograd.
#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// Each term is cast to `dtype` first. The result is contiguous: `out` if that is defined and can be
// written directly, else a new tensor.
at::Tensor running_sums(const at::Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype,
                        const at::Tensor& out = {});

}  // namespace torchops::ops
