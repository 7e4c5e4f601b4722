// The arithmetic that grid_sample and roi_align share, for host and device.
#pragma once

#include "core/numeric/wider_terms.h"
#include "core/problem/sample.h"

// A device keeps an array in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define TORCHOPS_EACH_TAP _Pragma("unroll")
#else
#define TORCHOPS_EACH_TAP
#endif

namespace torchops::sample {

template <typename T>
TORCHOPS_INLINE const T* address_in(const Planes& planes, int64_t image, int64_t channel,
                                    int64_t position) {
  return static_cast<const T*>(planes.data) + image * planes.image_stride +
         channel * planes.channel_stride + position * planes.position_stride;
}

// The result of one operation of a forward pass that computes its coordinates in Step.
template <typename Step>
TORCHOPS_INLINE MathType<Step> step(MathType<Step> value) {
  if constexpr (sizeof(Step) == 2) {
    return to_float(round_to<Step>(value));
  } else {
    return value;
  }
}

// a × b + c as such a forward pass computes it. PyTorch's CUDA kernels are all compiled to fuse.
template <typename Step, typename Real>
TORCHOPS_INLINE Real multiply_add(Real a, Real b, Real c, [[maybe_unused]] bool fuses) {
  if constexpr (sizeof(Step) == 2) {
    return step<Step>(step<Step>(a * b) + c);
  } else {
#ifdef __CUDA_ARCH__
    return std::fma(a, b, c);
#else
    return fuses ? std::fma(a, b, c) : a * b + c;
#endif
  }
}

// Consumes `sum`.
template <typename T>
TORCHOPS_INLINE T round_terms(ExactSum<MathType<T>>& sum) {
  if constexpr (sizeof(T) == 2) {
    return round_to_narrower<T>(sum, 1);
  } else {
    return sum.round();
  }
}

}  // namespace torchops::sample
