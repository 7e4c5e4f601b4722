// What at::empty does after its two dispatches, which take long enough to show in a small call.
#pragma once

#include <ATen/EmptyTensor.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

inline at::Tensor empty_on_cpu(at::IntArrayRef sizes, at::ScalarType type) {
  return at::detail::empty_cpu(sizes, type);
}

// Unlike at::detail::empty_cuda, this also links against a PyTorch without CUDA.
inline at::Tensor empty_on_current_gpu(at::IntArrayRef sizes, at::ScalarType type) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(at::kCUDA),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), type, std::nullopt);
}

}  // namespace torchops::ops
