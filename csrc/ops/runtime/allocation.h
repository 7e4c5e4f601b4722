#pragma once

#include "ops/compat/empty.h"

namespace torchops::ops {

// A new contiguous tensor on the CPU or a GPU, in less host time than at::empty takes.
inline at::Tensor allocate_tensor(at::IntArrayRef sizes, at::ScalarType type, at::Device device) {
  if (device.is_cpu()) return empty_on_cpu(sizes, type);
  const c10::DeviceGuard guard(device);
  return empty_on_current_gpu(sizes, type);
}

}  // namespace torchops::ops
