// Element types, as the kernels know them.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

namespace torchops {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <typename T>
struct Complex {
  T real, imag;
};

enum class DType : uint8_t {
  Bool,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  Complex64,
  Complex128,
};

constexpr bool is_signed_integer(DType type) { return type >= DType::Int8 && type <= DType::Int64; }
constexpr bool is_floating(DType type) { return type >= DType::Float16 && type <= DType::Float64; }
constexpr bool is_complex(DType type) { return type >= DType::Complex32; }

constexpr int size_of(DType type) {
  constexpr int kBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 4, 8, 16};
  return kBytes[static_cast<int>(type)];
}

template <typename T>
inline constexpr bool kIsFloat =
    std::is_floating_point_v<T> || std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The unsigned integer as wide as T.
template <typename T>
using BitsOf =
    std::conditional_t<sizeof(T) == 1, uint8_t,
                       std::conditional_t<sizeof(T) == 2, uint16_t,
                                          std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

// Calls visitor(T{}) with the floating-point type that `type` names.
template <typename Visitor>
decltype(auto) visit_float(DType type, Visitor&& visitor) {
  switch (type) {
    case DType::Float16:
      return visitor(Half{});
    case DType::BFloat16:
      return visitor(BFloat16{});
    case DType::Float32:
      return visitor(float{});
    case DType::Float64:
      return visitor(double{});
    default:
      throw std::logic_error("torchops: expected a floating-point type");
  }
}

// Calls visitor(U{}) with the unsigned integer as wide as `type`. Wrapping sums, copies and
// comparisons need only the width, which keeps the number of compiled kernels down.
template <typename Visitor>
decltype(auto) visit_bits(DType type, Visitor&& visitor) {
  switch (size_of(type)) {
    case 1:
      return visitor(uint8_t{});
    case 2:
      return visitor(uint16_t{});
    case 4:
      return visitor(uint32_t{});
    case 8:
      return visitor(uint64_t{});
    default:
      throw std::logic_error("torchops: expected a type of at most 8 bytes");
  }
}

}  // namespace torchops
