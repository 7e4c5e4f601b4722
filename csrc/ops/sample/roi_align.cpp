// The gradient of torchvision's roi_align, as an operator that does not need torchvision.
#include "ops/sample/roi_align.h"

#include "cpu/sample/sample.h"
#include "cuda/sample/sample.h"
#include "ops/compat/without_derivative.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/index_error.h"
#include "ops/sample/planes.h"

namespace torchops::ops {
namespace {

void check_roi_tensors(const at::Tensor& grad, const at::Tensor& rois,
                       at::IntArrayRef pooled_sizes) {
  TORCH_CHECK(rois.dim() == 2 && rois.size(1) == 5, kRoiAlignOp,
              "(): rois must have the shape (K, 5), not ", rois.sizes());
  TORCH_CHECK(
      grad.dim() == 4 && grad.size(0) == rois.size(0) && grad.sizes().slice(1) == pooled_sizes,
      kRoiAlignOp, "(): grad must have the shape ", pooled_sizes, " for each of ", rois.size(0),
      " rois, but has the shape ", grad.sizes());
  TORCH_CHECK(grad.device() == rois.device(), kRoiAlignOp, "(): grad is on ", grad.device(),
              " and rois on ", rois.device());
  TORCH_CHECK(grad.dtype() == rois.dtype() && grad.is_floating_point(), kRoiAlignOp,
              "(): grad and rois must have one floating-point dtype, not ", grad.dtype(), " and ",
              rois.dtype());
}

int roi_count(int64_t count, const char* what, int64_t limit = kMaxSamplePositions) {
  TORCH_CHECK(count <= limit, kRoiAlignOp, "(): ", count, " ", what, " are more than ", limit);
  return static_cast<int>(count);
}

at::Tensor roi_align_backward_meta(const at::Tensor& grad, const at::Tensor& /*rois*/,
                                   double /*spatial_scale*/, int64_t /*pooled_height*/,
                                   int64_t /*pooled_width*/, c10::SymInt batch_size,
                                   c10::SymInt channels, c10::SymInt height, c10::SymInt width,
                                   int64_t /*sampling_ratio*/, bool /*aligned*/) {
  return at::empty_symint(
      {std::move(batch_size), std::move(channels), std::move(height), std::move(width)},
      grad.options());
}

}  // namespace

at::Tensor roi_align_backward(const at::Tensor& grad, const at::Tensor& rois, double spatial_scale,
                              int64_t pooled_height, int64_t pooled_width, int64_t batch_size,
                              int64_t channels, int64_t height, int64_t width,
                              int64_t sampling_ratio, bool aligned) {
  check_roi_tensors(grad, rois, {channels, pooled_height, pooled_width});
  at::Tensor out =
      allocate_tensor({batch_size, channels, height, width}, grad.scalar_type(), grad.device());
  if (grad.numel() == 0 || out.numel() == 0) return out.zero_();

  roi_count(batch_size * height, "rows of pixels");
  const at::Tensor boxes = rois.resolve_neg().contiguous();
  const at::Tensor bins = with_adjacent_channels(grad.resolve_neg().reshape(
      {grad.size(0), channels, roi_count(pooled_height * pooled_width, "bins")}));
  const RoiAlignProblem problem{
      .dtype = dtype_of(kRoiAlignOp, grad.scalar_type()),
      .aligned = aligned,
      .fuses = fuses_scalar_code(grad.device()),
      .spatial_scale = spatial_scale,
      .sampling_ratio = roi_count(std::max<int64_t>(sampling_ratio, 0), "samples"),
      .sizes = {roi_count(width, "columns of pixels"), static_cast<int>(height)},
      .bins = {static_cast<int>(pooled_width), static_cast<int>(pooled_height)},
      .images = static_cast<int>(batch_size),
      .boxes = roi_count(rois.size(0), "rois"),
      .channels = roi_count(channels, "channels", kMaxSampleChannels),
      .rois = boxes.const_data_ptr(),
      .gradient = planes_of(bins)};
  const PixelGradients target{out.mutable_data_ptr(), out.stride(0)};
  if (out.is_cpu()) {
    IndexFault fault{};
    fault.op = kRoiAlignOp;
    if (!cpu::roi_align_gradient(problem, target, fault)) raise_index_error(fault);
    return out;
  }
  CudaCall call(out.device());
  if constexpr (kWithCuda) {
    cuda::roi_align_gradient(kRoiAlignOp, problem, target,
                             call.scratch(cuda::roi_align_scratch_bytes(problem)), call.context());
  }
  call.finish();
  return out;
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  using enum c10::DispatchKey;
  m.def(
      "roi_align_backward(Tensor grad, Tensor rois, float spatial_scale, int pooled_height, "
      "int pooled_width, SymInt batch_size, SymInt channels, SymInt height, SymInt width, "
      "int sampling_ratio, bool aligned) -> Tensor");
  for (const auto device : {CPU, CUDA}) m.impl(kRoiAlignOp, device, TORCH_FN(roi_align_backward));
  m.impl(kRoiAlignOp, Meta, TORCH_FN(roi_align_backward_meta));
  m.impl(kRoiAlignOp, Autograd, without_derivative());
}

}  // namespace torchops::ops
