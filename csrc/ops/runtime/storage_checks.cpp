#include "ops/runtime/storage_checks.h"

#include <array>

#include "ops/compat/interpose.h"
#include "ops/runtime/bindings.h"

namespace torchops::ops {
namespace {

// The shared check boxes a call's arguments, which shows in a small call, so these operators call
// check_storage() themselves.
constexpr auto kSelfCheckingOperators =
    std::to_array<std::string_view>({"scatter_add", "scatter_add_", "det_scatter", "det_scatter_",
                                     "_scatter", "_scatter_", "_scatter_onto_zeros", "_index_put",
                                     "_take", "reduce_axis", "argreduce", "_served_reduction"});

bool sparse_lacks_storage(const at::Tensor& tensor) {
  if (tensor.is_sparse())
    return lacks_storage(tensor._indices()) || lacks_storage(tensor._values());
  if (tensor.layout() == at::kSparseCsr) {
    return lacks_storage(tensor.crow_indices()) || lacks_storage(tensor.col_indices()) ||
           lacks_storage(tensor.values());
  }
  return tensor.layout() == at::kSparseCsc && sparse_lacks_storage(tensor.mT());
}

void check_storage_before_kernels(pybind11::module_& /*module*/) {
  // Never destroyed: an operator may be called while the process exits.
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorHandle& op : patch::operators_of_library("detops")) {
    const std::string name = op.operator_name().name.substr(std::string_view("detops::").size());
    if (std::ranges::find(kSelfCheckingOperators, name) != kSelfCheckingOperators.end()) continue;
    const auto check = [name, arity = op.schema().arguments().size()](
                           const c10::SafeKernelFunction& kernel, c10::DispatchKeySet keys,
                           torch::jit::Stack& stack) {
      if (any_lacks_storage(torch::jit::last(stack, arity))) raise_missing_storage(name);
      kernel.callBoxed(kernel.opHandle(), keys, &stack);
    };
    using enum c10::DispatchKey;
    for (const c10::DispatchKey key : {CPU, CUDA}) {
      if (op.hasKernelForDispatchKey(key) ||
          op.hasKernelForDispatchKey(CompositeExplicitAutograd)) {
        handles.push_back(patch::interpose(op, key, check));
      }
    }
  }
}

const Bindings kStorageCheckBindings(check_storage_before_kernels);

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
