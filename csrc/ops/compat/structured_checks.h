// Runs the argument checks of one of ATen's structured operators, and nothing else of it, so that
// an override accepts the same calls and words its errors alike in every version of PyTorch. The
// checks are the `meta` functions of the generated classes in at::meta, which are private.
#pragma once

#include "ops/compat/out_tensor.h"
#include "ops/patch/patch.h"

namespace torchops::ops::patch {

// The last parameters of set_output_raw_strided differ between versions, so they are deduced.
template <typename Meta, typename Setter = decltype(&at::impl::MetaBase::set_output_raw_strided)>
class Checker;

template <typename Meta, typename... Rest>
class Checker<Meta, void (at::impl::MetaBase::*)(int64_t, at::IntArrayRef, at::IntArrayRef,
                                                 at::TensorOptions, Rest...)>
    final : public Meta {
 public:
  explicit Checker(const Call& call) : call_(&call) {}

  void set_output_raw_strided(int64_t output, at::IntArrayRef sizes, at::IntArrayRef /*strides*/,
                              at::TensorOptions options, Rest... /*names*/) override {
    stand_in_ = call_->tensor(0);
    if (output == 0) dtype_ = options.dtype().toScalarType();
    if (const at::Tensor* target = call_->target(output)) prepare_out(*target, sizes, options);
  }

  // Checks may ask for the output's device. A functional call has no output yet, so it gets `self`.
  const at::Tensor& maybe_get_output(int64_t output) override {
    if (const at::Tensor* target = call_->target(output)) return *target;
    return stand_in_;
  }

  at::ScalarType dtype() const { return dtype_; }

 private:
  const Call* call_;
  at::ScalarType dtype_ = at::ScalarType::Undefined;
  at::Tensor stand_in_;
};

// Also resizes out= tensors. Returns the type of the first output.
template <typename Meta, typename... Arguments>
at::ScalarType check_as(const Call& call, const Arguments&... arguments) {
  Checker<Meta> checker(call);
  checker.meta(arguments...);
  return checker.dtype();
}

}  // namespace torchops::ops::patch
