// Overrides that scatter the pixels of each plane to the positions that a pool saved: max_unpool,
// and the backward passes of the fractional max pools, whose windows are random.
#include "ops/patch/images.h"

namespace torchops::ops::patch {
namespace {

constexpr const char* kFractionalPool[] = {"fractional_max_pool2d_backward",
                                           "fractional_max_pool3d_backward"};
constexpr const char* kUnpool[] = {"max_unpool2d", "max_unpool3d"};

// (grad_output, self, kernel_size, output_size, indices)
template <int kDims>
Results serve_fractional_pool(const Call& call) {
  const char* const op = kFractionalPool[kDims - 2];
  check_gradient_and_input(op, call, kDims);
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor& input = call.tensor(1);
  check_same_device(op, {grad, call.tensor(4)});
  const at::DimVector outputs = call[3].toDimVector();
  TORCH_CHECK(outputs.size() == kDims, op, "(): expected ", kDims, " output sizes, but got ",
              at::IntArrayRef(outputs));
  ResampleCall pool{op, resample::Terms::Selected, {}, input.sizes()};
  pool.knows_windows = false;
  for (int d = 0; d < kDims; ++d) {
    pool.axes.push_back(
        resample_axis(op, resample::Rule::AdaptivePool, input.size(d - kDims), outputs[d]));
  }
  return {resample_backward(pool, grad, call.tensor(4))};
}

// PyTorch's kernel raises for arguments that this does not serve, in its own words.
template <int kDims>
const char* objection_to_unpool(const Call& call) {
  const at::Tensor& values = call.tensor(0);
  const auto has_axes_from = [&](size_t argument, int64_t least) {
    const at::DimVector list = call[argument].toDimVector();
    return list.size() == kDims && std::ranges::min(list) >= least;
  };
  if (values.is_complex() || values.scalar_type() == at::kBool) {
    return c10::toString(values.scalar_type());
  }
  const bool is_valid = (values.dim() == kDims + 1 || values.dim() == kDims + 2) &&
                        c10::multiply_integers(values.sizes().slice(1)) > 0 &&
                        call.tensor(1).sizes() == values.sizes() &&
                        call.tensor(1).scalar_type() == at::kLong && has_axes_from(2, 0) &&
                        (kDims == 2 || (has_axes_from(3, 1) && has_axes_from(4, INT64_MIN)));
  return is_valid ? nullptr : "invalid arguments";
}

// (self, indices, output_size), and in 3-D (..., stride, padding), which change nothing
template <int kDims>
Results serve_unpool(const Call& call) {
  const at::Tensor& values = call.tensor(0);
  check_same_device(kUnpool[kDims - 2], {values, call.tensor(1)});
  at::DimVector sizes(values.sizes().slice(0, values.dim() - kDims));
  sizes.append(call[2].toDimVector());
  // As PyTorch lays out the result.
  const auto format =
      kDims == 2 && values.is_cpu() ? image_format(values, 2) : at::MemoryFormat::Contiguous;
  return {scatter_to_positions(values, call.tensor(1), kDims, sizes, format,
                               {kUnpool[kDims - 2], ScatterReduce::Set})};
}

std::vector<Override> unpool_overrides() {
  return {image_backward(kFractionalPool[0], serve_fractional_pool<2>),
          image_backward(kFractionalPool[1], serve_fractional_pool<3>),
          {kUnpool[0], {kUnpool[0], "max_unpool2d.out"}, serve_unpool<2>, objection_to_unpool<2>},
          {kUnpool[1], {kUnpool[1], "max_unpool3d.out"}, serve_unpool<3>, objection_to_unpool<3>}};
}

const OverrideFamily kUnpoolFamily(WhenStrict::PassOn, unpool_overrides());

}  // namespace
}  // namespace torchops::ops::patch
