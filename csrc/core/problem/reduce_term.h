// Reads a reduction's terms when their type is known only at run time. One conversion serves all
// the rare pairs of input type and `dtype=`, on either device.
#pragma once

#include "core/numeric/product_tree.h"
#include "core/problem/reduce.h"

namespace torchops {

// Zero-extended. `element` is aligned to its width.
TORCHOPS_INLINE uint64_t load_bits(const void* element, int bytes) {
  if (bytes == 4) return *static_cast<const uint32_t*>(element);
  if (bytes == 8) return *static_cast<const uint64_t*>(element);
  if (bytes == 2) return *static_cast<const uint16_t*>(element);
  return *static_cast<const uint8_t*>(element);
}

TORCHOPS_INLINE void store_bits(void* array, int64_t offset, int bytes, uint64_t bits) {
  if (bytes == 4) {
    static_cast<uint32_t*>(array)[offset] = static_cast<uint32_t>(bits);
  } else if (bytes == 8) {
    static_cast<uint64_t*>(array)[offset] = bits;
  } else if (bytes == 2) {
    static_cast<uint16_t*>(array)[offset] = static_cast<uint16_t>(bits);
  } else {
    static_cast<uint8_t*>(array)[offset] = static_cast<uint8_t>(bits);
  }
}

// The type of a complex type's parts; any other type itself.
constexpr DType component_of(DType type) {
  if (!is_complex(type)) return type;
  if (type == DType::Complex32) return DType::Float16;
  return type == DType::Complex64 ? DType::Float32 : DType::Float64;
}

// Casts the bits of a real element as Tensor.to does.
struct TermCast {
  DType from, to;
  int bytes;  // of `from`
  bool skip_nan, drop_sign;

  // For complex types, the cast of one part.
  static TermCast of(const ReduceProblem& problem) {
    const DType from = component_of(problem.in_type);
    return {from, component_of(problem.out_type), size_of(from),
            problem.reduction == Reduction::Nansum, problem.reduction == Reduction::AbsSum};
  }

  // Whether a term may differ from its element although the types are the same.
  TORCHOPS_INLINE bool alters_terms() const { return skip_nan || drop_sign; }

  // For a floating-point `to`, whose every value a double holds. As in c10, the way to a 16-bit
  // type leads through float.
  TORCHOPS_INLINE double to_real(uint64_t bits) const {
    double value;
    if (is_floating(from)) {
      value = floating_value(bits);
      if (skip_nan && value != value) return 0;
      if (drop_sign) value = fabs(value);
      if (from == to || to == DType::Float64) return value;
      value = static_cast<float>(value);
    } else if (from == DType::UInt64) {
      value = to == DType::Float64 ? static_cast<double>(bits) : static_cast<float>(bits);
    } else {
      const int64_t integer = integer_value(bits);
      value = to == DType::Float64 ? static_cast<double>(integer) : static_cast<float>(integer);
    }
    if (to == DType::Float16) return to_double(round_to<Half>(value));
    if (to == DType::BFloat16) return to_double(round_to<BFloat16>(value));
    return value;
  }

  // For an integer `to`, which keeps the low bits. Where C++ leaves the cast undefined and devices
  // differ, NaN gives 0 and other values saturate to int64.
  TORCHOPS_INLINE uint64_t to_integer(uint64_t bits) const {
    if (!is_floating(from)) return static_cast<uint64_t>(integer_value(bits));
    const double value = floating_value(bits);
    if (value != value) return 0;
    if (value >= 0x1p63) {
      return to == DType::UInt64 && value < 0x1p64 ? static_cast<uint64_t>(value) : INT64_MAX;
    }
    return static_cast<uint64_t>(static_cast<int64_t>(greater(value, -0x1p63)));
  }

 private:
  TORCHOPS_INLINE double floating_value(uint64_t bits) const {
    if (from == DType::Float32) return from_bits<float>(bits);
    if (from == DType::Float64) return from_bits<double>(bits);
    return from == DType::Float16 ? to_float(from_bits<Half>(bits))
                                  : to_float(from_bits<BFloat16>(bits));
  }

  TORCHOPS_INLINE int64_t integer_value(uint64_t bits) const {
    if (from == DType::Bool) return bits != 0 ? 1 : 0;  // Any byte but 0 is true.
    const int unused = is_signed_integer(from) ? 64 - 8 * bytes : 0;
    return static_cast<int64_t>(bits << unused) >> unused;
  }
};

// The bits of `value` rounded to the floating-point `type`.
TORCHOPS_INLINE uint64_t round_to_bits(double value, DType type) {
  if (type == DType::Float32) return to_bits(round_to<float>(value));
  if (type == DType::Float64) return to_bits(round_to<double>(value));
  return type == DType::Float16 ? to_bits(round_to<Half>(value))
                                : to_bits(round_to<BFloat16>(value));
}

// The factors and the result of Prod. T is double, Complex<double> or uint64_t: each stands for
// all the types that Product widens to it.
template <typename T>
struct Factors {
  static constexpr bool kComplex = std::is_same_v<T, Complex<double>>;
  struct Raw {
    uint64_t real, imag;
  };

  TermCast cast;
  int in_bytes, part_bytes;  // of an element of the input, and of a part of a result

  static Factors of(const ReduceProblem& problem) {
    return {TermCast::of(problem), size_of(problem.in_type),
            size_of(component_of(problem.out_type))};
  }

  TORCHOPS_INLINE Raw load(const void* in, int64_t offset) const {
    const char* element = static_cast<const char*>(in) + offset * in_bytes;
    const bool has_imag = kComplex && in_bytes != cast.bytes;
    return {load_bits(element, cast.bytes),
            has_imag ? load_bits(element + cast.bytes, cast.bytes) : 0};
  }

  TORCHOPS_INLINE T widen(Raw raw) const {
    if constexpr (kComplex) {
      return {cast.to_real(raw.real), cast.to_real(raw.imag)};
    } else if constexpr (kIsFloat<T>) {
      return cast.to_real(raw.real);
    } else {
      return cast.to_integer(raw.real);
    }
  }

  TORCHOPS_INLINE void store(void* out, int64_t offset, T product) const {
    if constexpr (kComplex) {
      store_bits(out, 2 * offset, part_bytes, round_to_bits(product.real, cast.to));
      store_bits(out, 2 * offset + 1, part_bytes, round_to_bits(product.imag, cast.to));
    } else if constexpr (kIsFloat<T>) {
      store_bits(out, offset, part_bytes, round_to_bits(product, cast.to));
    } else {
      store_bits(out, offset, part_bytes, product);
    }
  }
};

// Calls visitor(T{}) with the T of Factors for a product of type `type`.
template <typename Visitor>
void visit_product(DType type, Visitor&& visitor) {
  if (is_complex(type)) return visitor(Complex<double>{});
  if (is_floating(type)) return visitor(double{});
  visitor(uint64_t{});
}

}  // namespace torchops
