#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

inline constexpr const char* kRoiAlignOp = "roi_align_backward";

// detops::roi_align_backward, which takes the arguments of torchvision::_roi_align_backward.
at::Tensor roi_align_backward(const at::Tensor& grad, const at::Tensor& rois, double spatial_scale,
                              int64_t pooled_height, int64_t pooled_width, int64_t batch_size,
                              int64_t channels, int64_t height, int64_t width,
                              int64_t sampling_ratio, bool aligned);

}  // namespace torchops::ops
