#pragma once

#include "core/numeric/portable.h"

namespace torchops {

// Division of a non-negative int64 by a fixed positive one, as a multiplication (Granlund and
// Montgomery). The dividend is below 2^63, so adding it to the high product cannot overflow.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int64_t divisor) {
    if (divisor <= 1) return;
    const auto value = static_cast<uint64_t>(divisor);
    shift_ = bit_width(value - 1);
    const __uint128_t excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
    narrow_multiplier_ = static_cast<uint32_t>((multiplier_ - 1) >> 32) + 1;
  }

  TORCHOPS_INLINE int64_t divide(int64_t dividend) const {
    const auto value = static_cast<uint64_t>(dividend);
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(value, multiplier_);
#else
    const auto high = static_cast<uint64_t>((__uint128_t{value} * multiplier_) >> 64);
#endif
    return static_cast<int64_t>((high + value) >> shift_);
  }

  // The same, if dividend and divisor are below 2^31.
  TORCHOPS_INLINE uint32_t divide_narrow(uint32_t dividend) const {
    const auto high = static_cast<uint32_t>((uint64_t{dividend} * narrow_multiplier_) >> 32);
    return (high + dividend) >> shift_;
  }

 private:
  uint64_t multiplier_ = 0;
  uint32_t narrow_multiplier_ = 0;
  int shift_ = 0;
};

}  // namespace torchops
