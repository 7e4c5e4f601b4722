// What torchops.patch() puts in place of ATen's kernels. The overrides sit at the backend keys,
// below autograd, autocast, torch.func and tensor subclasses, which therefore work unchanged.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/problem/scatter.h"
#include "ops/compat/torch.h"

namespace torchops::ops::patch {

// The arguments of one call, by their position in the schema. Boxed arguments let one function
// serve the functional, in-place and out= overloads, whose leading arguments are the same.
class Call {
 public:
  // The call writes the `targets` arguments that begin at `first_target`.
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
  at::Tensor out(size_t output = 0) const {
    return output < targets_ ? *target(output) : at::Tensor();
  }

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
  // On a bad index on the CPU, run PyTorch's kernel to raise its own error. Only for kernels that
  // check every index.
  bool has_index_errors = false;
  // Installed only under patch(randperm=True).
  bool needs_randperm_option = false;
  // Rewrites the arguments above autograd, where PyTorch's derivative is wrong for some of them.
  void (*before_autograd)(std::span<c10::IValue> arguments) = nullptr;
  // PyTorch has one kernel for all backends, composed from other operators. Overrides it for dense
  // tensors on the CPU and CUDA.
  bool is_composite = false;
};

// What becomes of a call that an override declines, under patch(strict=True). Without it, the call
// always goes to PyTorch and is counted as passed.
enum class WhenStrict : uint8_t {
  // For every new override: a strict program that ran before the override existed must still run.
  PassOn,
  // For the overrides of release 0.1.0.
  Raise,
};

// Adds overrides to the patch. Define one at namespace scope, in the file that implements them:
//
//   const OverrideFamily kScanFamily(WhenStrict::PassOn, {{"cumsum", {"cumsum"}, serve_cumsum}});
struct OverrideFamily {
  OverrideFamily(WhenStrict when_strict, std::vector<Override> overrides);
};

// Counts a call that was served without passing through ATen. `name` is an Override's.
void count_served(std::string_view name);

// Told of each call that is counted, with its key in `served` or `passed`. It may take the GIL.
using CountListener = void (*)(bool served, std::string_view entry);
void set_count_listener(CountListener listener);

// Whether an override serves this overload for dense tensors.
bool is_overridden(const c10::OperatorName& overload);

// ATen's names for reductions, which include max and min.
ScatterReduce parse_aten_reduce(std::string_view name);

// Skips undefined tensors. The first is defined.
void check_same_device(const char* op, at::TensorList tensors);

}  // namespace torchops::ops::patch
