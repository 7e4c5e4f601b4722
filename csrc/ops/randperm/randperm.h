// detops.randperm, for C++ callers.
#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// Whether randperm has a kernel for the type: the integers and the four floating-point types.
bool randperm_supports(at::ScalarType type);

// The defaults are int64 and the CPU.
at::Tensor randperm(int64_t n, const std::optional<at::Generator>& generator,
                    std::optional<at::ScalarType> dtype, std::optional<at::Device> device);

// Resizes `out` to (n), as ATen's out= form does. It may have any stride, and be pinned.
at::Tensor& randperm_out(int64_t n, const std::optional<at::Generator>& generator, at::Tensor& out);

}  // namespace torchops::ops
