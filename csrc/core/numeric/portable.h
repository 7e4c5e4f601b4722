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

namespace torchops {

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
