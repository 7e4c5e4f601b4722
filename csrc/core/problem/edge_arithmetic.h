// Elementwise steps of message passing, rounded as PyTorch rounds them: a 16-bit step is made in
// float32, and its result is narrowed.
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

// The nearest T, ties to even, without leaving the wider type.
template <typename T>
TORCHOPS_INLINE MathType<T> narrowed(MathType<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t pair;  // The low half gets the zero.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.0F));
    return from_bits<float>(pair);
#else
    return is_nan(value) ? value : from_bits<float>(detail::round_upper_half(to_bits(value)));
#endif
  } else {
#ifdef __CUDA_ARCH__
    return to_float(round_number_to<Half>(value));
#else
    return to_float(round_to<Half>(value));
#endif
  }
}

// GATv2's hidden layer, leaky_relu(a + b), for rows of type T.
template <typename T>
TORCHOPS_INLINE MathType<T> leaky_sum(MathType<T> a, MathType<T> b, MathType<T> slope) {
  const MathType<T> sum = narrowed<T>(a + b);
  return narrowed<T>(sum * (sum > 0 ? 1 : slope));
}

}  // namespace torchops
