#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// The terms of a sum with `alpha`: round(round(alpha) × source), in source's dtype. Differentiable.
at::Tensor times_alpha(const char* op, const at::Tensor& source, const at::Scalar& alpha);

}  // namespace torchops::ops
