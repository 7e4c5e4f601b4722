#pragma once

#include <ATen/EmptyTensor.h>

#include "ops/compat/torch.h"

namespace torchops::ops {

// A new contiguous tensor on the CPU or a GPU. at::empty would cost two more dispatches, which
// show in a small call.
inline at::Tensor allocate_tensor(at::IntArrayRef sizes, at::ScalarType type, at::Device device) {
  if (device.is_cpu()) return at::detail::empty_cpu(sizes, type);
  const c10::DeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(at::kCUDA),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), type, std::nullopt);
}

}  // namespace torchops::ops
