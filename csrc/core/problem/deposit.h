// Adding a tensor's terms to an array of exact sums, in two passes: one finds the digits that the
// terms need and checks the index, and one adds them.
#pragma once

#include "core/numeric/exact_sum_array.h"
#include "core/problem/index_fault.h"
#include "core/problem/scatter.h"

namespace torchops {

// A place in the shape (outer, length, inner).
struct TermPlace {
  int64_t o, i, k;
};

// Term (o, i, k) joins the sum that a scatter would call its key. Without index values there is
// one slot, which makes it a sum over the middle dim.
struct DepositTerms {
  DType dtype;
  const void* data;
  TermPlace strides;
  ScatterIndex index;

  template <typename T>
  TORCHOPS_INLINE T at(TermPlace place) const {
    return static_cast<const T*>(
        data)[place.o * strides.o + place.i * strides.i + place.k * strides.k];
  }

  TORCHOPS_INLINE int64_t slot(TermPlace place) const {
    if (!index.values) return 0;
    return index.values[place.o * index.outer_stride + place.i * index.length_stride +
                        place.k * index.inner_stride];
  }

  TORCHOPS_INLINE int64_t number_of(TermPlace place) const {
    return (place.o * index.length + place.i) * index.inner + place.k;
  }

  TORCHOPS_INLINE TermPlace place_of(int64_t number) const {
    const int64_t row = number / index.inner;
    return {row / index.length, row % index.length, number % index.inner};
  }
};

// Every field merges by unsigned maximum and starts at 0, so a minimum is kept as its complement.
struct TermSurvey {
  uint64_t not_least;      // of the magnitudes' bits, for finite nonzero terms
  uint64_t greatest;       // likewise
  uint64_t has_specials;   // 0 or 1
  uint64_t not_first_bad;  // of the numbers of the terms whose slot is out of range

  template <typename T>
  TORCHOPS_INLINE void see(const DepositTerms& terms, TermPlace place) {
    const uint64_t magnitude = to_bits(terms.at<T>(place)) & Format<T>::kMagnitude;
    const bool finite = magnitude < Format<T>::kInfinity;
    const uint64_t counted = finite ? magnitude : 0;
    not_least = greater(not_least, counted == 0 ? 0 : ~counted);
    greatest = greater(greatest, counted);
    has_specials |= static_cast<uint64_t>(!finite);
    if (static_cast<uint64_t>(terms.slot(place)) >= static_cast<uint64_t>(terms.index.slots)) {
      not_first_bad = greater(not_first_bad, ~static_cast<uint64_t>(terms.number_of(place)));
    }
  }

  TORCHOPS_INLINE void merge(const TermSurvey& other) {
    not_least = greater(not_least, other.not_least);
    greatest = greater(greatest, other.greatest);
    has_specials |= other.has_specials;
    not_first_bad = greater(not_first_bad, other.not_first_bad);
  }
};

// The sums have the limbs of ExactSum, and room for the terms' total.
struct DepositProblem {
  const char* op;
  DepositTerms terms;
  FixedPoint sums;
  SpecialPlanes specials;

  // The limbs that one term touches.
  template <typename T>
  static constexpr int kTermLimbs = sizeof(T) == 8 ? 3 : 2;

  // Whether the slot and the planes that a term needs exist, as they do after a survey.
  template <typename T>
  TORCHOPS_INLINE bool has_room(T term, int64_t slot) const {
    if (static_cast<uint64_t>(slot) >= static_cast<uint64_t>(terms.index.slots)) return false;
    if (!is_finite(term)) return specials.bytes != nullptr;
    if ((to_bits(term) & Format<T>::kMagnitude) == 0) return true;
    const int plane = Digits<T>(term).limb - sums.low_bit / kDigitBits;
    return plane >= 0 && plane + kTermLimbs<T> <= sums.planes;
  }

  // Names the slot or plane that is missing for a term without room.
  template <typename T>
  TORCHOPS_INLINE IndexFault fault_of(TermPlace place) const {
    const int64_t number = terms.number_of(place);
    const int64_t slot = terms.slot(place);
    if (slot < 0 || slot >= terms.index.slots) {
      return {op, FaultKind::Index, slot, number, 0, terms.index.slots};
    }
    const T term = terms.at<T>(place);
    if (!is_finite(term)) return {op, FaultKind::Index, special_flag(term) / 2, number, 0, 0};
    const int plane = Digits<T>(term).limb - sums.low_bit / kDigitBits;
    const int missing = plane < 0 ? plane : plane + kTermLimbs<T> - 1;
    return {op, FaultKind::Index, missing, number, 0, sums.planes};
  }

  // Calls add(plane, amount) for each digit of a term, with room, of sum number `sum`.
  template <typename T, typename Add>
  TORCHOPS_INLINE void split(T term, int64_t sum, const Add& add) const {
    if (!is_finite(term)) return specials.set(sum, special_flag(term));
    if ((to_bits(term) & Format<T>::kMagnitude) == 0) return;
    const Digits<T> digits(term);
    const int plane = digits.limb - sums.low_bit / kDigitBits;
    add(plane, int64_t{digits.low});
    if constexpr (kTermLimbs<T> == 3) {
      add(plane + 1, int64_t{static_cast<uint32_t>(digits.high)});
      add(plane + 2, digits.high >> kDigitBits);
    } else {
      add(plane + 1, int64_t{digits.high});
    }
  }

  TORCHOPS_INLINE int64_t cells() const { return sums.planes * sums.sums; }
};

}  // namespace torchops
