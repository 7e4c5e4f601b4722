// What the overrides of the image operators share.
#pragma once

#include "ops/patch/patch.h"
#include "ops/resample/resample.h"

namespace torchops::ops::patch {

// For a backward pass, whose first argument is the output's gradient.
inline const char* objection_to_image_gradient(const Call& call) {
  const auto is_too_long = [](at::IntArrayRef sizes) {
    return std::ranges::any_of(sizes, [](int64_t size) { return size > resample::kMaxAxisSize; });
  };
  const at::Tensor& grad = call.tensor(0);
  if (!grad.is_floating_point()) return c10::toString(grad.scalar_type());
  // The input comes second, or else its sizes come third.
  const bool fits =
      !is_too_long(grad.sizes()) && !(call[1].isTensor() ? is_too_long(call.tensor(1).sizes())
                                                         : is_too_long(call[2].toDimVector()));
  return fits ? nullptr : "a dim of 2^30 or more";
}

// Checks (grad_output, self, ...) for an operator with `dims` spatial dims.
inline void check_gradient_and_input(const char* op, const Call& call, int64_t dims) {
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor& input = call.tensor(1);
  check_same_device(op, {grad, input});
  TORCH_CHECK(input.dim() == dims + 1 || input.dim() == dims + 2, op, "(): expected a ", dims + 1,
              "D or ", dims + 2, "D input, but got shape ", input.sizes());
  TORCH_CHECK(grad.dim() == input.dim(), op, "(): expected a ", input.dim(),
              "D grad_output, but got shape ", grad.sizes());
  TORCH_CHECK(grad.dtype() == input.dtype(), op, "(): expected dtype ", input.dtype(),
              " for grad_output, but got ", grad.dtype());
}

// The override of an operator and of its `grad_input` overload.
inline Override image_backward(const char* name, Results (*serve)(const Call&)) {
  return {name,
          {name, static_name(std::string(name) + ".grad_input")},
          serve,
          objection_to_image_gradient};
}

}  // namespace torchops::ops::patch
