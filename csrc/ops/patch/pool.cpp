// Overrides of the backward passes of the pools whose windows are fixed. The plain 2-D pools repeat
// as they are. Each result is laid out as PyTorch's is.
#include "ops/patch/images.h"

namespace torchops::ops::patch {
namespace {

constexpr const char* kAdaptiveAverage[] = {"_adaptive_avg_pool2d_backward",
                                            "_adaptive_avg_pool3d_backward"};
constexpr const char* kAdaptiveMax[] = {"adaptive_max_pool2d_backward",
                                        "adaptive_max_pool3d_backward"};
constexpr const char* kAveragePool = "avg_pool3d_backward";
constexpr const char* kMaxPool = "max_pool3d_with_indices_backward";

// (grad_output, self), and for a maximum (..., indices)
template <int kDims, resample::Terms kTerms>
Results serve_adaptive_pool(const Call& call) {
  constexpr bool kIsMax = kTerms == resample::Terms::Selected;
  const char* const op = (kIsMax ? kAdaptiveMax : kAdaptiveAverage)[kDims - 2];
  check_gradient_and_input(op, call, kDims);
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor& input = call.tensor(1);
  const at::Tensor indices = kIsMax ? call.tensor(2) : at::Tensor();
  check_same_device(op, {grad, indices});
  ResampleAxes axes;
  for (int dim = -kDims; dim < 0; ++dim) {
    axes.push_back(
        resample_axis(op, resample::Rule::AdaptivePool, input.size(dim), grad.size(dim)));
  }
  const auto format = kDims == 2 ? image_format(input, 2) : at::MemoryFormat::Contiguous;
  return {resample_backward({op, kTerms, axes, input.sizes(), format}, grad, indices)};
}

// An argument that has one value for each of three axes, or one for all.
int64_t pool_argument(const char* op, const char* name, const at::DimVector& values, size_t axis,
                      int64_t least) {
  TORCH_CHECK(values.size() == 1 || values.size() == 3, op, "(): ", name,
              " must be one int or three, but got ", at::IntArrayRef(values));
  const int64_t value = values[values.size() == 1 ? 0 : axis];
  TORCH_CHECK(value >= least && value <= INT32_MAX, op, "(): ", name, " must be at least ", least,
              " and fit an int32, but got ", at::IntArrayRef(values));
  return value;
}

// (grad_output, self, kernel_size, stride, padding, ...). A dilated window counts as all the pixels
// between its ends, since a saved index tells which of them was read.
ResampleAxes pool_axes(const char* op, const Call& call, const at::DimVector& dilation,
                       bool ceil_mode) {
  check_gradient_and_input(op, call, 3);
  const at::DimVector kernel = call[2].toDimVector();
  const at::DimVector stride = call[3].toDimVector();
  const at::DimVector padding = call[4].toDimVector();
  ResampleAxes axes;
  for (size_t a = 0; a < 3; ++a) {
    const int64_t width = pool_argument(op, "kernel_size", kernel, a, 1);
    const int64_t span = (width - 1) * pool_argument(op, "dilation", dilation, a, 1) + 1;
    const int64_t step = stride.empty() ? width : pool_argument(op, "stride", stride, a, 1);
    const int64_t margin = pool_argument(op, "padding", padding, a, 0);
    TORCH_CHECK(margin <= span / 2, op, "(): padding should be at most half of the kernel size");
    const int64_t size = call.tensor(1).size(static_cast<int64_t>(a) - 3);
    int64_t outputs = (size + 2 * margin - span + (ceil_mode ? 2 * step - 1 : step)) / step;
    // Rounding up adds no window that starts in the padding.
    if (ceil_mode && (outputs - 1) * step >= size + margin) --outputs;
    resample::Axis& axis =
        axes.emplace_back(resample_axis(op, resample::Rule::Pool, size, outputs));
    axis.kernel = span;
    axis.stride = step;
    axis.padding = margin;
  }
  return axes;
}

// (..., ceil_mode, count_include_pad, divisor_override?)
Results serve_average_pool(const Call& call) {
  ResampleAxes axes = pool_axes(kAveragePool, call, {1}, call[5].toBool());
  const std::optional<int64_t> divisor = call[7].toOptional<int64_t>();
  TORCH_CHECK(divisor != 0, kAveragePool, "(): divisor must be not zero");
  for (resample::Axis& axis : axes) {
    axis.counts_padding = call[6].toBool();
    if (divisor) axis.divisor = &axis == axes.data() ? *divisor : 1;
  }
  return {resample_backward({kAveragePool, resample::Terms::Averaged, axes, call.tensor(1).sizes()},
                            call.tensor(0))};
}

// (..., dilation, ceil_mode, indices)
Results serve_max_pool(const Call& call) {
  const at::Tensor& input = call.tensor(1);
  const ResampleAxes axes = pool_axes(kMaxPool, call, call[5].toDimVector(), call[6].toBool());
  check_same_device(kMaxPool, {input, call.tensor(7)});
  return {resample_backward(
      {kMaxPool, resample::Terms::Selected, axes, input.sizes(), image_format(input, 3)},
      call.tensor(0), call.tensor(7))};
}

std::vector<Override> pool_overrides() {
  using enum resample::Terms;
  return {{kAdaptiveAverage[0],
           {kAdaptiveAverage[0]},
           serve_adaptive_pool<2, Averaged>,
           objection_to_image_gradient},
          {kAdaptiveAverage[1],
           {kAdaptiveAverage[1], "adaptive_avg_pool3d_backward.grad_input"},
           serve_adaptive_pool<3, Averaged>,
           objection_to_image_gradient},
          image_backward(kAdaptiveMax[0], serve_adaptive_pool<2, Selected>),
          image_backward(kAdaptiveMax[1], serve_adaptive_pool<3, Selected>),
          image_backward(kAveragePool, serve_average_pool),
          image_backward(kMaxPool, serve_max_pool)};
}

const OverrideFamily kPoolFamily(WhenStrict::PassOn, pool_overrides());

}  // namespace
}  // namespace torchops::ops::patch
