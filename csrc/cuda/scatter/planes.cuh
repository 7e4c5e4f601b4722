// Fixed point over just the bits that a call's terms have. An output is one int64 word in each of a
// few planes; a word takes `digit_bits` bits of a term, and has the headroom to add all updates.
//
// Bits are numbered from the last place of float32's subnormals, in which every term is whole.
#pragma once

#include "core/numeric/slot_result.h"

namespace torchops::cuda {

// A finite float's magnitude, as significand × 2^position.
struct Magnitude {
  static constexpr int kBits = Format<float>::kFractionBits + 1;
  int position;
  uint32_t significand;

  __device__ __forceinline__ explicit Magnitude(float term) {
    const uint32_t bits = to_bits(term) & Format<float>::kMagnitude;
    position = greater<int>(bits >> (kBits - 1), 1) - 1;
    significand = bits - (position << (kBits - 1));
  }
};

// What some terms are like. Starts as zeros, and its fields combine by their maximum.
struct alignas(16) BitRange {
  static constexpr int kAllBits = Format<float>::kRangeBits;
  int top;    // no bit is set from here up,
  int depth;  // nor below kAllBits - depth
  int has_specials, has_bad_index;

  __device__ __forceinline__ bool is_empty() const { return top == 0; }
  __device__ __forceinline__ int bottom() const { return kAllBits - depth; }

  __device__ __forceinline__ void add(float term) {
    if (!is_finite(term)) {
      has_specials = 1;
    } else if (term != 0) {
      const Magnitude magnitude(term);
      top = greater(top, magnitude.position + Magnitude::kBits);
      depth = greater(depth, kAllBits + 1 - __ffs(magnitude.significand) - magnitude.position);
    }
  }

  // For memory that other threads widen too.
  __device__ __forceinline__ void widen_atomically(const BitRange& other) {
    if (!other.is_empty()) {
      atomicMax(&top, other.top);
      atomicMax(&depth, other.depth);
    }
    if (other.has_specials != 0) atomicMax(&has_specials, 1);
    if (other.has_bad_index != 0) atomicMax(&has_bad_index, 1);
  }
};

// The planes for a BitRange. The digits come first, from the highest down. With specials, one more
// plane counts the terms that are +∞ or NaN, and the next those that are -∞ or NaN. If the rule
// needs it, the last plane counts each row's updates, in its first column.
class DigitPlanes {
 public:
  // So that results can load this many without asking.
  static constexpr int kMinDigits = 2;

  __device__ __forceinline__ DigitPlanes(const BitRange& range, int digit_bits, SumRule rule)
      : top_(range.top),
        digit_bits_(digit_bits),
        reciprocal_((0xffff + digit_bits) / digit_bits),
        digits_(greater((range.top - range.bottom() + digit_bits - 1) / digit_bits, kMinDigits)),
        has_specials_(range.has_specials != 0),
        rule_(rule) {}

  __device__ __forceinline__ int for_terms() const { return digits_ + (has_specials_ ? 2 : 0); }
  __device__ __forceinline__ int count() const { return for_terms() + rule_.needs_count(); }

  __device__ __forceinline__ bool can_hold(const BitRange& range) const {
    return (range.is_empty() || (range.top <= top_ && range.bottom() >= unit(digits_ - 1))) &&
           (has_specials_ || range.has_specials == 0);
  }

  // What these planes can hold, and `range` too.
  __device__ __forceinline__ BitRange widened(const BitRange& range) const {
    return {greater(top_, range.top),
            greater(BitRange::kAllBits - greater(unit(digits_ - 1), 0), range.depth),
            has_specials_ || range.has_specials != 0, 0};
  }

  // Whether the term lies wholly in the first plane, as nearly all ordinary ones do. If so, `word`
  // is its value there. No special term passes, since no plane reaches above the finite range.
  __device__ __forceinline__ bool fits_first(float term, int64_t& word) const {
    const auto [position, significand] = Magnitude(term);
    const auto shift = static_cast<uint32_t>(position - unit(0));
    const auto value = static_cast<int32_t>(term < 0 ? -significand : significand);
    word = static_cast<int64_t>(static_cast<uint64_t>(int64_t{value}) << shift % 64);
    return shift <= static_cast<uint32_t>(digit_bits_ - Magnitude::kBits);
  }

  // `first` goes to `plane` and `second` to the next.
  struct Parts {
    int plane;
    int64_t first, second;
  };

  // Of a term that these planes cannot hold, the parts are wrong and may lie outside them.
  __device__ __forceinline__ Parts split(float term) const {
    if (!is_finite(term)) return {digits_, !(term < 0), !(term > 0)};
    const auto [position, significand] = Magnitude(term);
    // The product divides exactly, since the distance is below 2^16 / digit_bits.
    const int plane = greater(top_ - position - Magnitude::kBits, 0) * reciprocal_ >> 16;
    const int shift = lesser(position - unit(plane), 63);
    // A digit is wider than a significand, so what falls below this plane fits the next.
    const int below = greater(-shift, 0);
    const uint64_t first = uint64_t{significand >> below} << greater(shift, 0);
    const uint64_t second = uint64_t{significand & ((1U << below) - 1)} << (digit_bits_ - below);
    return {plane, static_cast<int64_t>(term < 0 ? -first : first),
            static_cast<int64_t>(term < 0 ? -second : second)};
  }

  // The result of the output whose words lie `stride` apart. `leading` has its first ones.
  template <typename T>
  __device__ __forceinline__ T result(const int64_t (&leading)[kMinDigits], const int64_t* words,
                                      uint32_t stride, uint32_t column, T self) const {
    const int64_t updates = rule_.needs_count() ? (words - column)[for_terms() * stride] : 1;
    FastSum<T> sum{};
    const auto add = [&](int64_t word, int plane) {
      sum.add_scaled(word, Format<float>::kQuantum + unit(plane));
    };
#pragma unroll
    for (int plane = 0; plane < kMinDigits; ++plane) add(leading[plane], plane);
#pragma unroll 1
    for (int plane = kMinDigits; plane < digits_; ++plane) add(words[plane * stride], plane);
    T proved;
    if (specials(words, stride) == 0 && try_slot_result(sum, self, updates, rule_, proved)) {
      return proved;
    }
    return exact_result(*this, words, stride, self, updates);
  }

 private:
  // The lowest bit of a plane.
  __device__ __forceinline__ int unit(int plane) const { return top_ - (plane + 1) * digit_bits_; }

  __device__ __forceinline__ uint32_t specials(const int64_t* words, uint32_t stride) const {
    if (!has_specials_) return 0;
    return (words[digits_ * stride] != 0 ? kPlusInfinity : 0) |
           (words[(digits_ + 1) * stride] != 0 ? kMinusInfinity : 0);
  }

  template <typename T>
  __device__ __noinline__ static T exact_result(DigitPlanes planes, const int64_t* words,
                                                uint32_t stride, T self, int64_t updates) {
    ExactSum<T> sum{};
    sum.specials = planes.specials(words, stride);
    for (int plane = 0; plane < planes.digits_; ++plane) {
      const int64_t word = words[plane * stride];
      if (word == 0) continue;
      // A word is a whole number of T's quanta, so a shift to the right loses nothing.
      const int shift = planes.unit(plane) + Format<float>::kQuantum - Format<T>::kQuantum;
      const int left = greater(shift, 0);
      const __int128 scaled = __int128{word >> greater(-shift, 0)} << left % kDigitBits;
      int64_t* limbs = sum.limbs + left / kDigitBits;
      limbs[0] += static_cast<uint32_t>(scaled);
      limbs[1] += static_cast<uint32_t>(scaled >> kDigitBits);
      limbs[2] += static_cast<int64_t>(scaled >> 2 * kDigitBits);
    }
    return slot_result(sum, self, updates, planes.rule_);
  }

  int top_, digit_bits_, reciprocal_, digits_;
  bool has_specials_;
  SumRule rule_;
};

}  // namespace torchops::cuda
