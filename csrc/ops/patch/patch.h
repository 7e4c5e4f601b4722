// What torchops.patch() puts in place of ATen's kernels. The overrides sit at the backend keys,
// below autograd, autocast, torch.func and tensor subclasses, which therefore work unchanged.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/problem/scatter.h"
#include "ops/compat/torch.h"

namespace torchops::ops::patch {

// The arguments of one call, by their position in the schema. Boxed arguments let one function
// serve the functional, in-place and out= overloads, whose leading arguments are the same.
class Call {
 public:
  // Those from `first_target` on, `targets` in number, are the tensors that the call writes.
  Call(c10::ArrayRef<c10::IValue> arguments, size_t first_target, size_t targets)
      : arguments_(arguments), first_target_(first_target), targets_(targets) {}

  const c10::IValue& operator[](size_t i) const { return arguments_[i]; }
  const at::Tensor& tensor(size_t i) const { return arguments_[i].toTensor(); }
  // Undefined for None.
  at::Tensor optional_tensor(size_t i) const {
    return arguments_[i].isNone() ? at::Tensor() : tensor(i);
  }

  // `self` of an in-place call, an out= tensor, or null in a functional call.
  const at::Tensor* target(size_t output = 0) const {
    return output < targets_ ? &tensor(first_target_ + output) : nullptr;
  }
  // The same, but undefined in a functional call.
  at::Tensor out() const { return targets_ > 0 ? *target() : at::Tensor(); }

 private:
  c10::ArrayRef<c10::IValue> arguments_;
  size_t first_target_, targets_;
};

// Each is a new tensor, which is copied to the call's target if it has one, or the target itself.
using Results = c10::SmallVector<at::Tensor, 4>;

struct Override {
  const char* name = "";               // in reports
  std::vector<const char*> overloads;  // without "aten::"
  Results (*serve)(const Call&) = nullptr;
  // Why the call goes to PyTorch instead, or null.
  const char* (*objection)(const Call&) = nullptr;
  // Serves the sparse layouts and leaves the dense kernels alone.
  bool sparse = false;
  // PyTorch's CPU kernel checks every index, so it can be asked how it words a bad one.
  bool has_index_errors = false;
};

std::vector<Override> scatter_overrides();
std::vector<Override> reduce_overrides();
std::vector<Override> count_overrides();
std::vector<Override> embedding_overrides();
std::vector<Override> sparse_overrides();
Override segment_override();
Override randperm_override();

// The name in reports of a gather and a scatter that were served as one.
inline constexpr const char* kFusedGather = "gather_add";

// Counts a call that came by another way than ATen. `name` is an Override's, or kFusedGather.
void count_served(std::string_view name);

// ATen's names for reductions, which include max and min.
ScatterReduce parse_aten_reduce(std::string_view name);

// Skips undefined tensors. The first is defined.
void check_same_device(const char* op, at::TensorList tensors);

// Checks an out= tensor's type and device as ATen's generated code does, and resizes it.
void prepare_out(const at::Tensor& out, at::IntArrayRef sizes, at::TensorOptions options);

// A kernel that is handed the one it replaced.
using Interposer = std::function<void(const c10::SafeKernelFunction& previous, c10::DispatchKeySet,
                                      torch::jit::Stack&)>;

// Replaces the kernel at `key`, without a warning, for as long as the handle lives.
c10::RegistrationHandleRAII interpose(const c10::OperatorHandle& op, c10::DispatchKey key,
                                      Interposer kernel);

// `overload` is "name" or "name.overload". Empty if this version of PyTorch lacks it.
std::optional<c10::OperatorHandle> find_aten_operator(std::string_view overload);

}  // namespace torchops::ops::patch
