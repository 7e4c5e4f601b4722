// Overrides of the backward passes of interpolate. Nearest resizing repeats as it is.
#include "ops/patch/images.h"

namespace torchops::ops::patch {
namespace {

struct Resize {
  const char* name;
  resample::Rule rule;
  size_t dims;
  bool keeps_format;  // whether PyTorch lays out the result as grad_output is
};

// In the precision of the forward pass.
template <typename W>
W resize_scale(const resample::Axis& axis, std::optional<double> factor) {
  if (axis.align_corners) {
    return axis.outputs > 1 ? static_cast<W>(axis.inputs - 1) / static_cast<W>(axis.outputs - 1)
                            : 0;
  }
  return factor && *factor > 0 ? static_cast<W>(1 / *factor)
                               : static_cast<W>(axis.inputs) / static_cast<W>(axis.outputs);
}

// A scale factor just above one leaves an axis its size. Some of PyTorch's forward kernels then
// ignore the factor: on the CPU for that axis, and on CUDA only if all axes keep their sizes.
bool ignores_factor(resample::Rule rule, bool on_cpu, bool keeps_all_sizes) {
  using enum resample::Rule;
  return on_cpu ? rule != Cubic : keeps_all_sizes && (rule == Linear || rule == Cubic);
}

// (grad_output, output_size, input_size, align_corners, a scale factor for each axis)
Results resize_backward(const Resize& op, const Call& call) {
  const at::Tensor& grad = call.tensor(0);
  const at::DimVector outputs = call[1].toDimVector();
  const at::DimVector inputs = call[2].toDimVector();
  TORCH_CHECK(outputs.size() == op.dims && inputs.size() == op.dims + 2, op.name, "(): expected ",
              op.dims, " output sizes and ", op.dims + 2, " input sizes, but got ", outputs.size(),
              " and ", inputs.size());
  const bool keeps_all_sizes = at::IntArrayRef(inputs).slice(2).equals(outputs);
  ResampleAxes axes;
  for (size_t d = 0; d < op.dims; ++d) {
    TORCH_CHECK(inputs[d + 2] > 0 && outputs[d] > 0, op.name,
                "(): input and output sizes should be greater than 0, but got ",
                at::IntArrayRef(inputs), " and ", at::IntArrayRef(outputs));
    resample::Axis axis = resample_axis(op.name, op.rule, inputs[d + 2], outputs[d]);
    axis.align_corners = call[3].toBool();
    axis.follows_cpu = grad.is_cpu();
    const std::optional<double> factor = call[4 + d].toOptional<double>();
    axis.scale = grad.scalar_type() == at::kDouble ? resize_scale<double>(axis, factor)
                                                   : resize_scale<float>(axis, factor);
    if (axis.inputs == axis.outputs &&
        (axis.scale == 1 || ignores_factor(op.rule, grad.is_cpu(), keeps_all_sizes))) {
      axis.rule = resample::Rule::Replicate;  // with no padding, a copy
    }
    axes.push_back(axis);
  }
  const auto format = op.keeps_format ? image_format(grad, op.dims) : at::MemoryFormat::Contiguous;
  return {resample_backward({op.name, resample::Terms::Weighted, axes, inputs, format}, grad)};
}

template <const Resize& kOp>
Override resize_override() {
  return image_backward(kOp.name, [](const Call& call) { return resize_backward(kOp, call); });
}

constexpr Resize kLinear{"upsample_linear1d_backward", resample::Rule::Linear, 1, false};
constexpr Resize kBilinear{"upsample_bilinear2d_backward", resample::Rule::Linear, 2, true};
constexpr Resize kTrilinear{"upsample_trilinear3d_backward", resample::Rule::Linear, 3, true};
constexpr Resize kBicubic{"upsample_bicubic2d_backward", resample::Rule::Cubic, 2, false};
constexpr Resize kAntialiasedBilinear{"_upsample_bilinear2d_aa_backward",
                                      resample::Rule::AntialiasedLinear, 2, true};
constexpr Resize kAntialiasedBicubic{"_upsample_bicubic2d_aa_backward",
                                     resample::Rule::AntialiasedCubic, 2, false};

const OverrideFamily kResizeFamily(WhenStrict::PassOn,
                                   {resize_override<kLinear>(), resize_override<kBilinear>(),
                                    resize_override<kTrilinear>(), resize_override<kBicubic>(),
                                    resize_override<kAntialiasedBilinear>(),
                                    resize_override<kAntialiasedBicubic>()});

}  // namespace
}  // namespace torchops::ops::patch
