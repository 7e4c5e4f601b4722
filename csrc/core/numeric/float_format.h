// The four floating-point formats, and conversions that round once.
#pragma once

#include <cmath>

#include "core/numeric/dtype.h"
#include "core/numeric/portable.h"

namespace torchops {

template <typename T>
struct Format {
  static_assert(kIsFloat<T>);
  using Bits = BitsOf<T>;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kExponentBits = std::is_same_v<T, Half> ? 5 : kBits == 64 ? 11 : 8;
  static constexpr int kFractionBits = kBits - 1 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  // Every finite value is an integer multiple of 2^kQuantum, below 2^(kQuantum + kRangeBits).
  static constexpr int kQuantum = 1 - kBias - kFractionBits;
  static constexpr int kRangeBits = kBias + 1 - kQuantum;

  static constexpr Bits kSign = Bits{1} << (kBits - 1);
  static constexpr Bits kMagnitude = kSign - 1;
  static constexpr Bits kFraction = (Bits{1} << kFractionBits) - 1;
  static constexpr Bits kInfinity = kMagnitude - kFraction;
  // The one pattern of every computed NaN.
  static constexpr Bits kNan = kInfinity | (Bits{1} << (kFractionBits - 1));
};

template <typename T>
TORCHOPS_INLINE BitsOf<T> to_bits(T value) {
  return bit_cast<BitsOf<T>>(value);
}

template <typename T>
TORCHOPS_INLINE T from_bits(uint64_t bits) {
  return bit_cast<T>(static_cast<BitsOf<T>>(bits));
}

template <typename T>
TORCHOPS_INLINE T computed_nan() {
  return from_bits<T>(Format<T>::kNan);
}

template <typename T>
TORCHOPS_INLINE bool is_nan(T value) {
  return (to_bits(value) & Format<T>::kMagnitude) > Format<T>::kInfinity;
}

template <typename T>
TORCHOPS_INLINE bool is_finite(T value) {
  return (to_bits(value) & Format<T>::kMagnitude) < Format<T>::kInfinity;
}

TORCHOPS_INLINE float to_float(float value) { return value; }

TORCHOPS_INLINE float to_float(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

TORCHOPS_INLINE float to_float(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  // Integer masks, so that loops vectorize and no float subnormal slows the processor.
  const uint32_t magnitude = value.bits & 0x7fffU;
  const uint32_t special = -static_cast<uint32_t>(magnitude >= 0x7c00U);
  const uint32_t subnormal = -static_cast<uint32_t>(magnitude < 0x400U);
  const uint32_t as_normal = ((magnitude << 13) + (112U << 23)) | (special & 0x7f800000U);
  const uint32_t as_subnormal = to_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return bit_cast<float>((as_normal & ~subnormal) | (as_subnormal & subnormal) |
                         ((value.bits & 0x8000U) << 16));
#endif
}

// The type in which PyTorch computes with a T.
template <typename T>
using MathType = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
TORCHOPS_INLINE MathType<T> widened(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return to_float(value);
  }
}

template <typename T>
TORCHOPS_INLINE double to_double(T value) {
  if constexpr (std::is_same_v<T, double>) {
    return value;
  } else {
    return to_float(value);
  }
}

namespace detail {

// Going through float would round twice. Instead add a power of two whose last place is T's last
// place at this magnitude: the addition rounds as T would, and leaves T's significand in the
// sum's low bits. A significand that rounds up to the next binade carries into the exponent.
template <typename T>
TORCHOPS_INLINE T round_to_16_bits(double value) {
  using F = Format<T>;
  constexpr int64_t kLowest = 1023 + 1 - F::kBias;
  constexpr int64_t kPastHighest = 1023 + F::kBias + 1;
  const uint64_t bits = to_bits(value);
  const auto field = static_cast<int64_t>((bits >> 52) & 0x7ff);
  const int64_t exponent = lesser(greater(field, kLowest), kPastHighest);
  const uint64_t anchor = static_cast<uint64_t>(exponent + 52 - F::kFractionBits) << 52;
  const auto significand =
      static_cast<int64_t>(to_bits(fabs(value) + bit_cast<double>(anchor)) - anchor);
  const int64_t magnitude =
      lesser<int64_t>(((exponent - kLowest) << F::kFractionBits) + significand, F::kInfinity);
  return from_bits<T>(static_cast<uint64_t>(magnitude) | ((bits >> 48) & F::kSign));
}

// Leaves the bfloat16 that is nearest to a float, which is not NaN, in the upper half of its bits.
// Just under half a last place, and one more if that place is odd, carries where it must.
TORCHOPS_INLINE uint32_t round_upper_half(uint32_t bits) {
  return (bits + 0x7fffU + ((bits >> 16) & 1U)) & 0xffff0000U;
}

}  // namespace detail

// The nearest T, ties to even, in one rounding. `value` is not NaN.
template <typename T>
TORCHOPS_INLINE T round_number_to(double value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    T rounded;
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(rounded.bits) : "d"(value));
    } else {
      asm("cvt.rn.bf16.f64 %0, %1;" : "=h"(rounded.bits) : "d"(value));
    }
    return rounded;
#else
    return detail::round_to_16_bits<T>(value);
#endif
  }
}

// The same from a float, for which a GPU needs no float64.
template <typename T>
TORCHOPS_INLINE T round_number_to(float value) {
#ifdef __CUDA_ARCH__
  T rounded;
  if constexpr (std::is_floating_point_v<T>) {
    rounded = value;
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  } else if constexpr (__CUDA_ARCH__ >= 800) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  } else {
    rounded.bits = detail::round_upper_half(to_bits(value)) >> 16;
  }
  return rounded;
#else
  return round_number_to<T>(double{value});
#endif
}

// The same for any float or double: a NaN becomes the computed NaN.
template <typename T, typename Real>
TORCHOPS_INLINE T round_to(Real value) {
  const T rounded = round_number_to<T>(value);
  return value != value ? computed_nan<T>() : rounded;  // NOLINT(misc-redundant-expression)
}

// a × b, rounded once to T. A double holds the product of two narrower values exactly. A float
// holds that of two 16-bit values, unless bfloat16's overflows either way or is below 2^-134, and
// so rounds to zero either way.
template <typename T>
TORCHOPS_INLINE T rounded_product(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return a * b;
  } else {
#ifdef __CUDA_ARCH__
    return round_to<T>(to_float(a) * to_float(b));
#else
    return round_to<T>(to_double(a) * to_double(b));
#endif
  }
}

}  // namespace torchops
