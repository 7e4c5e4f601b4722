// The two elementwise steps of a histogram, for for_each().
#pragma once

#include "core/numeric/float_format.h"
#include "core/problem/strided_scatter.h"

namespace torchops {

// The bin of each of some elements, by PyTorch's formula: (value - low) × bins / (high - low), each
// step rounded to the values' type, so that a value on an edge falls in the same bin.
struct FindBins {
  DType dtype = DType::Float32;
  const void* values = nullptr;
  Strides strides;
  int64_t first_value = 0;

  int64_t bins = 1;
  double low = 0, high = 0;  // for floating-point values, whose type holds them
  int64_t integer_low = 0, integer_high = 0;

  // Bins are numbered from `first_bin`. A value in none of these `bin_count` gets that number.
  int64_t first_bin = 0, bin_count = 1;
  int32_t* out = nullptr;

  TORCHOPS_INLINE void operator()(int64_t i) const {
    const int64_t bin = bin_at(strides.offset(first_value + i)) - first_bin;
    out[i] = static_cast<int32_t>(bin >= 0 && bin < bin_count ? bin : bin_count);
  }

 private:
  // -1 outside the range.
  TORCHOPS_INLINE int64_t bin_at(int64_t offset) const {
    switch (dtype) {
      case DType::Float16:
        return bin_of(static_cast<const Half*>(values)[offset]);
      case DType::BFloat16:
        return bin_of(static_cast<const BFloat16*>(values)[offset]);
      case DType::Float32:
        return bin_of(static_cast<const float*>(values)[offset]);
      case DType::Float64:
        return bin_of(static_cast<const double*>(values)[offset]);
      default:
        return bin_of_integer(integer_at(values, dtype, offset));
    }
  }

  TORCHOPS_INLINE int64_t bin_of_integer(int64_t value) const {
    if (value < integer_low || value > integer_high) return -1;
    const auto above_low = [&](int64_t x) { return static_cast<uint64_t>(x) - integer_low; };
    return static_cast<int64_t>(
        lesser<uint64_t>(above_low(value) * bins / above_low(integer_high), bins - 1));
  }

  template <typename T>
  TORCHOPS_INLINE int64_t bin_of(T element) const {
    using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    const auto rounded = [](Wide step) -> Wide {
      if constexpr (sizeof(T) == 2) return to_float(round_to<T>(step));
      return step;
    };
    const auto value = static_cast<Wide>(to_double(element));
    const auto from = static_cast<Wide>(low);
    const auto to = static_cast<Wide>(high);
    if (!(value >= from && value <= to)) return -1;
    const Wide scaled = rounded(rounded(value - from) * rounded(static_cast<Wide>(bins)));
    const Wide place = rounded(scaled / rounded(to - from));
    // A step may have overflowed, and left an infinity or a NaN.
    if (place >= static_cast<Wide>(bins)) return bins - 1;
    return place > 0 ? lesser(static_cast<int64_t>(place), bins - 1) : 0;
  }
};

// Rounds counts to bfloat16 once. PyTorch's cast goes through float32, and rounds twice.
struct RoundCounts {
  const int64_t* counts;
  BFloat16* out;

  TORCHOPS_INLINE void operator()(int64_t i) const {
    out[i] = round_to<BFloat16>(static_cast<double>(counts[i]));
  }
};

}  // namespace torchops
