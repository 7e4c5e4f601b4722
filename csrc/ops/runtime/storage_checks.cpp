#include "ops/runtime/storage_checks.h"

namespace torchops::ops {
namespace {

bool sparse_lacks_storage(const at::Tensor& tensor) {
  if (tensor.is_sparse())
    return lacks_storage(tensor._indices()) || lacks_storage(tensor._values());
  if (tensor.layout() == at::kSparseCsr) {
    return lacks_storage(tensor.crow_indices()) || lacks_storage(tensor.col_indices()) ||
           lacks_storage(tensor.values());
  }
  return tensor.layout() == at::kSparseCsc && sparse_lacks_storage(tensor.mT());
}

}  // namespace

bool lacks_storage(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_nested()) return false;
  if (tensor.layout() != at::kStrided) return sparse_lacks_storage(tensor);
  if (tensor.numel() == 0 || !tensor.has_storage()) return false;
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return std::cmp_greater((last + 1) * tensor.element_size(), tensor.storage().nbytes());
}

bool any_lacks_storage(c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue& argument) {
    return argument.isTensor() ? lacks_storage(argument.toTensor())
                               : argument.isList() && any_lacks_storage(argument.toListRef());
  });
}

void raise_missing_storage(std::string_view op) {
  TORCH_CHECK(false, op,
              "(): a tensor has a non-zero number of elements, but its data is not allocated: its "
              "storage was freed, or is too small for its shape");
}

}  // namespace torchops::ops
