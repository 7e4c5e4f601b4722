// The elementwise steps around a scatter, each rounded once: the product with `alpha`, and the
// division of a gradient by a count, which the element type may be too narrow to hold.
#pragma once

#include "core/numeric/float_interval.h"
#include "core/problem/broadcast_ints.h"

namespace torchops {

// out[i] = values[i] / its count, or without counts round(multiplier) × values[i].
// The arrays are contiguous and floating-point, and `size` is positive.
struct RescaleProblem {
  DType dtype = DType::Float32;
  int64_t size = 0;
  const void* values = nullptr;
  void* out = nullptr;
  BroadcastInts counts;
  double multiplier = 1;
};

template <typename T>
TORCHOPS_INLINE T rounded_quotient(T value, int64_t count) {
  if constexpr (kAvoidsFloat64 && sizeof(T) < 8) {
    if (count <= kMaxFloatCount) {
      const auto divisor = static_cast<float>(count);
      return round_to<T>(sizeof(T) == 4 ? to_float(value) / divisor
                                        : divide_to_odd(to_float(value), divisor));
    }
  }
  const auto divisor = static_cast<double>(count);
  return round_to<T>(std::is_same_v<T, double> ? to_double(value) / divisor
                                               : divide_to_odd(to_double(value), divisor));
}

}  // namespace torchops
