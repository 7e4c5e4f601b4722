#include "ops/sample/planes.h"

#include "ops/runtime/allocation.h"
#include "ops/runtime/rearrange.h"

namespace torchops::ops {

Planes planes_of(const at::Tensor& tensor) {
  const void* data = tensor.const_data_ptr();
  const bool has_vectors =
      tensor.stride(1) == 1 && tensor.size(1) % kSampleVector == 0 &&
      tensor.stride(0) % kSampleVector == 0 && tensor.stride(2) % kSampleVector == 0 &&
      reinterpret_cast<uintptr_t>(data) % (kSampleVector * tensor.element_size()) == 0;
  return {data, tensor.stride(0), tensor.stride(1), tensor.stride(2), has_vectors};
}

bool has_scattered_channels(const at::Tensor& tensor) {
  return tensor.size(1) > kSampleVector && tensor.stride(1) > 1 && tensor.stride(2) != 0;
}

at::Tensor with_adjacent_channels(const at::Tensor& tensor) {
  if (!has_scattered_channels(tensor)) return tensor;
  const at::Tensor copy = allocate_tensor({tensor.size(0), tensor.size(2), tensor.size(1)},
                                          tensor.scalar_type(), tensor.device());
  return rearrange(copy.transpose(1, 2), tensor);
}

bool fuses_scalar_code([[maybe_unused]] at::Device device) {
#ifdef __x86_64__
  return !device.is_cpu();
#else
  return true;
#endif
}

}  // namespace torchops::ops
