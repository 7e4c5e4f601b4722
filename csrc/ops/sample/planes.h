// What the sampling operators share: the layout of their operands, and how the forward pass rounds.
#pragma once

#include "core/problem/sample.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// A CUDA kernel has a block index for each strip of channels, and at most 65,535 of those.
inline constexpr int64_t kMaxSampleChannels = 1 << 20;

// For a tensor of shape (images, channels, positions).
Planes planes_of(const at::Tensor& tensor);

// Whether the channels of a position lie so far apart that a kernel which visits the positions in
// no order had better read a copy.
bool has_scattered_channels(const at::Tensor& tensor);

// The tensor, or such a copy with its channels last.
at::Tensor with_adjacent_channels(const at::Tensor& tensor);

// Whether compilers fuse a multiplication and an addition in PyTorch's scalar code for this device.
bool fuses_scalar_code(at::Device device);

}  // namespace torchops::ops
