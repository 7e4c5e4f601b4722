// A scatter within 64 MB of scratch, for when a strategy cannot have what it asks for. It gives the
// same bits, but reads the indices once for each range of outputs.
#pragma once

#include "core/problem/strided_scatter.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

int64_t count_passes(const StridedScatter& scatter);

// Checks the indices before it writes. Never waits for the GPU.
void scatter_in_passes(const StridedScatter& scatter, at::Device device);

}  // namespace torchops::ops
