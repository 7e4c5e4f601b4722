#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// out.copy_(in) for tensors of one shape, dtype and device that do not overlap. On a GPU, ATen's
// copy reads or writes a transposed matrix one sector per element; this one moves it in tiles.
at::Tensor rearrange(const at::Tensor& out, const at::Tensor& in);

}  // namespace torchops::ops
