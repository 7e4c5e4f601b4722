// What lets one piece of code compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#define TORCHOPS_OUTLINE __host__ __device__ __noinline__
#else
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#define TORCHOPS_OUTLINE __attribute__((noinline))
#endif

// The A100, the H100 and the B200 add doubles at half the rate of floats, and every other GPU at
// 1/32 of it or less. The build may choose for all.
#if !defined(TORCHOPS_SUM_BITS) && defined(__CUDA_ARCH__)
#define TORCHOPS_SUM_BITS \
  (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 ? 64 : 32)
#endif

namespace torchops {

// Whether the code that is being compiled sums float32 and narrower without float64.
#ifdef __CUDA_ARCH__
inline constexpr bool kAvoidsFloat64 = TORCHOPS_SUM_BITS == 32;
#else
inline constexpr bool kAvoidsFloat64 = false;
#endif

template <typename To, typename From>
TORCHOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
TORCHOPS_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TORCHOPS_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

TORCHOPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

TORCHOPS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The bits needed to write `value`; 0 for 0.
TORCHOPS_INLINE int bit_width(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(value));
#else
  return value == 0 ? 0 : 64 - __builtin_clzll(value);
#endif
}

}  // namespace torchops
