// Keeps a bad index away from PyTorch's CUDA kernels in the backward pass of a patched operator.
//
// Our forward pass records a bad index and goes on. PyTorch's derivative then looks the same index
// up with gather, index_select and the like, whose device assert would end the CUDA context. So in
// a built-in backward pass those calls are served by our take, or get a checked copy of the index.
// Their results do not change, and so they are neither counted in reports nor subject to `strict`.
#include <span>

#include "cuda/scatter/index_keys.h"
#include "ops/compat/calling_thread.h"
#include "ops/compat/interpose.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/bindings.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/int_arrays.h"
#include "ops/scatter/from_tensors.h"

namespace torchops::ops::patch {
namespace {

namespace lookups {

using Arguments = std::span<c10::IValue>;

constexpr const char* kOp = "backward";

bool holds_positions(const at::Tensor& index) {
  return index.defined() && (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
}

// The same positions along a dim of `size`, but a bad one is reported and replaced by 0.
at::Tensor checked(const at::Tensor& index, int64_t size, at::Device device) {
  if (!holds_positions(index) || index.numel() == 0 || size == 0 || !device.is_cuda()) return index;
  at::Tensor values = index.is_cpu() ? index.to(device) : index;
  if (values.device() != device) return index;
  // One more element holds the kernel's flag.
  const at::Tensor keys = allocate_tensor({index.numel() + 1}, index.scalar_type(), device);
  IndexKeysProblem problem;
  problem.op = kOp;
  problem.updates = index.numel();
  problem.dim_count = 1;
  problem.dims[0] = {broadcast_ints(values, index.sizes(), 1), size};
  problem.keys = keys.mutable_data_ptr();
  problem.wide = index.scalar_type() == at::kLong;
  const CudaCall call(device);
  if constexpr (kWithCuda) {
    auto* flag = static_cast<int32_t*>(problem.keys) + problem.updates * (problem.wide ? 2 : 1);
    cuda::index_keys(problem, flag, call.context());
  }
  call.finish();
  return keys.resize_(index.sizes());
}

// Each of the following returns the call's result, or else makes its arguments safe for PyTorch's
// kernel and returns an undefined tensor. Arguments that PyTorch refuses are left for it to refuse.

// (self, dim, index, ...)
at::Tensor check_along_dim(Arguments call) {
  const at::Tensor& self = call[0].toTensor();
  const int64_t dim = at::maybe_wrap_dim(call[1].toInt(), self.dim());
  call[2] = checked(call[2].toTensor(), self.dim() == 0 ? 1 : self.size(dim), self.device());
  return {};
}

bool can_take(const at::Tensor& self, const at::Tensor& index) {
  return holds_positions(index) && index.device() == self.device() && self.dim() > 0 &&
         self.numel() > 0 && find_dtype(self.scalar_type()) && !is_named(self);
}

at::Tensor gather(Arguments call) {
  const at::Tensor& self = call[0].toTensor();
  const at::Tensor& index = call[2].toTensor();
  if (!can_take(self, index) || index.dim() != self.dim()) return check_along_dim(call);
  const int64_t dim = at::maybe_wrap_dim(call[1].toInt(), self.dim());
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (d != dim && index.size(d) > self.size(d)) return {};
  }
  return take_from(kOp, self, dim, index);
}

at::Tensor index_select(Arguments call) {
  const at::Tensor& self = call[0].toTensor();
  const at::Tensor& index = call[2].toTensor();
  if (!can_take(self, index) || index.dim() != 1) return check_along_dim(call);
  const int64_t dim = at::maybe_wrap_dim(call[1].toInt(), self.dim());
  at::DimVector sizes(self.sizes());
  at::DimVector strides(self.dim(), 0);
  sizes[dim] = index.size(0);
  strides[dim] = index.stride(0);
  return take_from(kOp, self, dim, index.as_strided(sizes, strides));
}

// (self, index)
at::Tensor take(Arguments call) {
  const at::Tensor& self = call[0].toTensor();
  call[1] = checked(call[1].toTensor(), self.numel(), self.device());
  return {};
}

// (self, indices)
at::Tensor index(Arguments call) {
  const at::Tensor& self = call[0].toTensor();
  OptionalIndices indices;
  int64_t dim = 0;
  for (const c10::IValue& entry : call[1].toListRef()) {
    const at::Tensor index = entry.isNone() ? at::Tensor() : entry.toTensor();
    if (dim >= self.dim()) return {};
    indices.push_back(index.defined() ? std::optional(checked(index, self.size(dim), self.device()))
                                      : std::nullopt);
    dim += index.defined() && !holds_positions(index) ? index.dim() : 1;
  }
  call[1] = std::move(indices);
  return {};
}

// (grad, indices, offsets, offset2bag, bag_size, max_indices, num_weights, scale_grad_by_freq,
// mode, sparse, ...). A sparse gradient keeps the indices, and adding it to a dense one trusts
// them.
at::Tensor embedding_bag_backward(Arguments call) {
  if (call[9].toBool()) {
    call[1] = checked(call[1].toTensor(), call[6].toInt(), call[0].toTensor().device());
  }
  return {};
}

// (grad, output, data, reduce, lengths?, offsets?, axis, initial?). PyTorch's kernel does not check
// offsets at all. The forward pass has reported them if they are bad.
at::Tensor segment_reduce_backward(Arguments call) {
  const auto is_given = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined();
  };
  if (!is_given(call[4]) && !is_given(call[5])) return {};
  const at::Tensor offsets = is_given(call[5])
                                 ? call[5].toTensor()
                                 : at::constant_pad_nd(call[4].toTensor().cumsum(-1), {1, 0});
  call[4] = c10::IValue();
  call[5] = offsets.clamp(0, call[2].toTensor().size(call[6].toInt()));
  return {};
}

using Guard = at::Tensor (*)(Arguments);

constexpr std::pair<const char*, Guard> kGuards[] = {
    {"gather", gather},
    {"index_select", index_select},
    {"index_fill_.int_Scalar", check_along_dim},
    {"take", take},
    {"index.Tensor", index},
    {"_embedding_bag_backward", embedding_bag_backward},
    {"_segment_reduce_backward", segment_reduce_backward},
};

c10::RegistrationHandleRAII install(const char* overload, Guard guard) {
  const std::optional<c10::OperatorHandle> op = find_aten_operator(overload);
  TORCH_CHECK(op, "torchops.patch(): this PyTorch has no operator aten::", overload);
  const size_t arity = op->schema().arguments().size();
  return interpose(*op, c10::DispatchKey::CUDA,
                   [guard, arity](const c10::SafeKernelFunction& previous, c10::DispatchKeySet keys,
                                  torch::jit::Stack& stack) {
                     at::Tensor result;
                     if (in_builtin_backward()) result = guard(Arguments(stack).last(arity));
                     if (!result.defined()) {
                       previous.callBoxed(previous.opHandle(), keys, &stack);
                       return;
                     }
                     torch::jit::drop(stack, arity);
                     stack.emplace_back(std::move(result));
                   });
}

void set_guarded(bool guarded) {
  // Never destroyed: PyTorch may call a guard while the process exits.
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  handles.clear();
  if (!guarded || !kWithCuda) return;
  for (const auto& [overload, guard] : kGuards) handles.push_back(install(overload, guard));
}

const Bindings kBindings([](pybind11::module_& module) {
  module.def("guard_backward_lookups", &set_guarded);
});

}  // namespace lookups
}  // namespace
}  // namespace torchops::ops::patch
