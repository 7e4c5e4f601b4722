#include "ops/resample/resample.h"

#include "cpu/resample/resample.h"
#include "cuda/resample/resample.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

resample::Images as_images(const at::Tensor& tensor, const void* data, int64_t dims) {
  resample::Images images{.data = const_cast<void*>(data)};  // NOLINT(*-const-cast)
  if (tensor.dim() == dims + 2) images.image_stride = tensor.stride(0);
  images.channel_stride = tensor.stride(-dims - 1);
  std::ranges::copy(tensor.strides().slice(tensor.dim() - dims), std::end(images.strides) - dims);
  return images;
}

// Where the planes of all images are evenly spaced, they become the channels of one image, so that
// a kernel has enough channels to take several at a time.
void merge_images_into_channels(resample::Problem& problem) {
  const auto all = {&problem.grad, &problem.indices, &problem.result};
  if (problem.channels == 1) {
    for (resample::Images* images : all) images->channel_stride = images->image_stride;
  }
  const auto is_even = [&](const resample::Images* images) {
    return images->image_stride == problem.channels * images->channel_stride;
  };
  if (std::ranges::all_of(all, is_even)) problem.channels *= std::exchange(problem.images, 1);
}

void check_positions(const char* op, const at::Tensor& positions, const at::Tensor& values) {
  TORCH_CHECK(positions.scalar_type() == at::kLong, op,
              "(): elements in indices should be type int64 but got: ", positions.scalar_type());
  TORCH_CHECK(positions.sizes() == values.sizes(), op, "(): expected indices of shape ",
              values.sizes(), ", but got ", positions.sizes());
}

// Returns false for a max pool that it leaves to the scatter.
bool try_launch_resample(const resample::Problem& problem, bool knows_windows, at::Device device) {
  const bool is_selected = problem.terms == resample::Terms::Selected;
  if (device.is_cpu()) {
    // For a window of only -inf, PyTorch's CPU kernels may save a position outside it.
    if (is_selected) return false;
    if (!explain_only({"strips", 0, table_bytes(problem)})) cpu::run_resample(problem);
    return true;
  }
  CudaCall call(device);
  if constexpr (kWithCuda) {
    const cuda::Context& context = call.context();
    if (is_selected) {
      const std::optional<cuda::SelectedPlan> plan = cuda::plan_selected(problem, context.limits);
      if (!plan) return false;
      const bool has_whole_planes = plan->slice_tiles.size == 1 && plan->row_tiles.size == 1;
      if (!knows_windows && !has_whole_planes) return false;
      if (!explain_only({"selected", 1, 0})) cuda::run_selected(problem, *plan, context);
      return true;
    }
    const cuda::PixelsPlan plan = cuda::plan_pixels(problem, context.limits, forced_strategy());
    if (!explain_only(plan.summary)) {
      cuda::run_pixels(problem, plan, call.scratch(plan.summary.scratch_bytes), context);
    }
  }
  return true;
}

}  // namespace

resample::Axis resample_axis(const char* op, resample::Rule rule, int64_t inputs, int64_t outputs) {
  TORCH_CHECK(inputs >= 0 && outputs >= 0 && std::max(inputs, outputs) <= resample::kMaxAxisSize,
              op, "(): cannot map ", inputs, " pixels to ", outputs);
  return {.rule = rule, .inputs = static_cast<int>(inputs), .outputs = static_cast<int>(outputs)};
}

at::Tensor scatter_to_positions(const at::Tensor& values, const at::Tensor& positions, int64_t dims,
                                at::IntArrayRef sizes, at::MemoryFormat format,
                                const ScatterOptions& options) {
  check_positions(options.op, positions, values);
  at::Tensor result = at::empty(sizes, values.options(), format).zero_();
  if (result.numel() == 0) return result;
  const at::Tensor planes = result.flatten(-dims);  // a view, in either format
  try {
    scatter_out(planes, -1, positions.flatten(-dims), values.flatten(-dims), options, planes);
  } catch (const c10::IndexError& error) {
    // PyTorch's CPU kernels raise a RuntimeError that begins like this.
    TORCH_CHECK(!values.is_cpu(), "Found an invalid max index: ", error.msg());
    throw;
  }
  return result;
}

at::Tensor resample_backward(const ResampleCall& call, const at::Tensor& grad,
                             const at::Tensor& indices) {
  const int64_t dims = std::ssize(call.axes);
  at::DimVector output_sizes(call.input_sizes.slice(0, call.input_sizes.size() - dims));
  for (const resample::Axis& axis : call.axes) output_sizes.push_back(axis.outputs);
  TORCH_CHECK(grad.sizes().equals(output_sizes), call.op, "(): expected grad_output of shape ",
              at::IntArrayRef(output_sizes), ", but got ", grad.sizes());
  if (call.terms == resample::Terms::Selected) check_positions(call.op, indices, grad);
  at::Tensor result = at::empty(call.input_sizes, grad.options(), call.result_format);
  if (result.numel() == 0 || grad.numel() == 0) return result.zero_();

  resample::Problem problem;
  problem.dtype = dtype_of(call.op, grad.scalar_type());
  problem.terms = call.terms;
  if (grad.dim() == dims + 2) problem.images = grad.size(0);
  problem.channels = grad.size(-dims - 1);
  std::ranges::copy(call.axes, std::end(problem.axes) - dims);
  problem.grad = as_images(grad, grad.const_data_ptr(), dims);
  if (indices.defined()) problem.indices = as_images(indices, indices.const_data_ptr(), dims);
  problem.result = as_images(result, result.mutable_data_ptr(), dims);
  merge_images_into_channels(problem);
  if (try_launch_resample(problem, call.knows_windows, grad.device())) return result;
  result.reset();
  return scatter_to_positions(grad, indices, dims, call.input_sizes, call.result_format, {call.op});
}

}  // namespace torchops::ops
