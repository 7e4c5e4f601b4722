// Amax, Amin, Any, All, ArgMax and ArgMin, each as the largest unsigned key of an output's terms.
// Any and All are the largest and the smallest magnitude, compared with zero.
#pragma once

#include "core/numeric/ordering.h"
#include "core/problem/reduce.h"

namespace torchops {

template <typename Bits>
struct ExtremeKeys {
  Ordering<Bits> ordering;
  Bits mask;  // drops the sign bits for Any and All
  // With a position the two zeros tie, so the key of -0 becomes that of +0.
  Bits negative_zero_key, zero_key;
  bool is_truth;
  bool is_bool = false;  // Any byte but 0 is true, so they all tie.

  static ExtremeKeys of(Reduction reduction, DType type) {
    using enum Reduction;
    using Order = Ordering<Bits>;
    const bool largest = reduction == Amax || reduction == Any || reduction == ArgMax;
    if (reduction == Any || reduction == All) {
      Bits mask = type >= DType::Float16 ? Order::kMagnitude : Order::kAll;
      if (is_complex(type)) mask ^= Order::kSign >> (4 * sizeof(Bits));
      return {Order::of(DType::UInt64, largest), mask, 0, 0, true};
    }
    const Order ordering = Order::of(type, largest);
    return {ordering,        Order::kAll, ordering.key(ordering.is_float() ? Order::kSign : 0),
            ordering.key(0), false,       type == DType::Bool};
  }

  // No byte is a float, and bytes come too fast for the tests that floats need.
  TORCHOPS_INLINE Bits key(Bits element) const {
    if constexpr (sizeof(Bits) == 1) {
      return lesser<Bits>(element, is_bool ? 1 : UINT8_MAX) ^ ordering.flip;
    } else {
      return ordering.key(element & mask);
    }
  }

  TORCHOPS_INLINE Bits with_equal_zeros(Bits key) const {
    return sizeof(Bits) > 1 && key == negative_zero_key ? zero_key : key;
  }

  TORCHOPS_INLINE Bits key_with_position(Bits element) const {
    return with_equal_zeros(sizeof(Bits) == 1 ? key(element) : ordering.key(element));
  }

  // Whether several bit patterns have this key, once the zeros are equal.
  TORCHOPS_INLINE bool is_ambiguous(Bits key) const {
    return ordering.is_float() && (key == zero_key || key == Ordering<Bits>::kAll);
  }

  TORCHOPS_INLINE Bits result(Bits key) const {
    const Bits value = ordering.value(key);
    return is_truth ? static_cast<Bits>(value != 0) : value;
  }
};

}  // namespace torchops
