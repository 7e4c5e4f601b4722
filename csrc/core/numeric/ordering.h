// Maps any real element to an unsigned key, so that every minimum and maximum is an unsigned
// maximum and one kernel per width serves all types and both directions.
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

template <typename Bits>
struct Ordering {
  static constexpr Bits kAll = static_cast<Bits>(~Bits{0});
  static constexpr Bits kMagnitude = kAll >> 1;
  static constexpr Bits kSign = kAll - kMagnitude;

  Bits flip;           // applied to every value
  Bits flip_negative;  // applied as well where the sign bit is set
  Bits infinity;       // a larger magnitude is a NaN; kMagnitude for integers
  Bits nan;

  static Ordering of(DType type, bool largest) {
    const Bits direction = largest ? 0 : kAll;
    if (!is_floating(type)) {
      const Bits sign = is_signed_integer(type) ? kSign : 0;
      return {static_cast<Bits>(direction ^ sign), 0, kMagnitude, 0};
    }
    return visit_float(type, [&]<typename T>(T) {
      return Ordering{static_cast<Bits>(direction ^ kSign), kMagnitude,
                      static_cast<Bits>(Format<T>::kInfinity), static_cast<Bits>(Format<T>::kNan)};
    });
  }

  TORCHOPS_INLINE bool is_float() const { return flip_negative != 0; }

  // -0 orders below +0, and NaN wins in both directions. No key is below 0.
  TORCHOPS_INLINE Bits key(Bits value) const {
    const Bits ordered = value ^ flip ^ ((value & kSign) != 0 ? flip_negative : Bits{0});
    return (value & kMagnitude) > infinity ? kAll : ordered;
  }

  // For extremes with a position, where the two zeros tie.
  TORCHOPS_INLINE Bits key_with_equal_zeros(Bits value) const {
    return key(is_float() && value == kSign ? Bits{0} : value);
  }

  // The inverse of key(); any NaN comes back as the computed NaN.
  TORCHOPS_INLINE Bits value(Bits key) const {
    if (is_float() && key == kAll) return nan;
    const Bits unflipped = key ^ flip;
    return unflipped ^ ((unflipped & kSign) != 0 ? flip_negative : Bits{0});
  }
};

}  // namespace torchops
