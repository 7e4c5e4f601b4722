#pragma once

#include "ops/compat/empty.h"

namespace torchops::ops {

// A new contiguous tensor on the CPU or a GPU, in less host time than at::empty takes.
inline at::Tensor allocate_tensor(at::IntArrayRef sizes, at::ScalarType type, at::Device device) {
  if (device.is_cpu()) return empty_on_cpu(sizes, type);
  const c10::DeviceGuard guard(device);
  return empty_on_current_gpu(sizes, type);
}

// The same, or else the caller's out= tensor, which may be undefined, if a kernel that reads
// `input` can write straight to it.
inline at::Tensor allocate_result(at::IntArrayRef sizes, at::ScalarType type,
                                  const at::Tensor& input, const at::Tensor& offered) {
  if (offered.defined() && offered.scalar_type() == type && offered.device() == input.device() &&
      !offered.is_alias_of(input) && !offered.is_conj() && !offered.is_neg()) {
    if (offered.numel() == 0 && offered.sizes() != sizes) offered.resize_(sizes);
    if (offered.sizes() == sizes && offered.is_contiguous()) return offered;
  }
  return allocate_tensor(sizes, type, input.device());
}

}  // namespace torchops::ops
