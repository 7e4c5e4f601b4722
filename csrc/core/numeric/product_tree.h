// The one order in which products are taken. It is part of the released result bits.
//
// Terms are widened to double and multiplied pairwise: (0, 1), (2, 3), ..., then those results
// in the same way; a term without a partner moves up as it is. The root is rounded to the output
// type. Any aligned run of 2^k terms is a subtree, so a kernel may multiply such runs apart and
// push their results, in order, into another tree.
#pragma once

#include "core/numeric/float_format.h"

namespace torchops {

// How T is multiplied. Integers wrap, so their order does not matter.
template <typename T>
struct Product {
  using Wide = std::conditional_t<kIsFloat<T>, double, uint64_t>;

  TORCHOPS_INLINE static Wide widen(T term) {
    if constexpr (kIsFloat<T>) {
      return to_double(term);
    } else {
      return static_cast<Wide>(term);
    }
  }

  TORCHOPS_INLINE static Wide multiply(Wide a, Wide b) { return a * b; }

  TORCHOPS_INLINE static T round(Wide product) {
    if constexpr (kIsFloat<T>) {
      return round_to<T>(product);
    } else {
      return static_cast<T>(product);
    }
  }
};

template <typename T>
struct Product<Complex<T>> {
  using Wide = Complex<double>;

  TORCHOPS_INLINE static Wide widen(Complex<T> term) {
    return {to_double(term.real), to_double(term.imag)};
  }

  TORCHOPS_INLINE static Wide multiply(Wide a, Wide b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }

  TORCHOPS_INLINE static Complex<T> round(Wide product) {
    return {round_to<T>(product.real), round_to<T>(product.imag)};
  }
};

// Evaluates the tree from left to right, for up to 2^kLevels - 1 pushes.
template <typename T, int kLevels = 48>
class ProductTree {
 public:
  using Wide = typename Product<T>::Wide;

  TORCHOPS_INLINE void push(Wide subtree) {
    int level = 0;
    for (; ((count_ >> level) & 1) != 0; ++level) {
      subtree = Product<T>::multiply(waiting_[level], subtree);
    }
    waiting_[level] = subtree;
    ++count_;
  }

  // Needs at least one push.
  TORCHOPS_INLINE Wide root() const {
    int level = 0;
    while (((count_ >> level) & 1) == 0) ++level;
    Wide product = waiting_[level];
    for (++level; (count_ >> level) != 0; ++level) {
      if (((count_ >> level) & 1) != 0) product = Product<T>::multiply(waiting_[level], product);
    }
    return product;
  }

 private:
  Wide waiting_[kLevels];  // a finished subtree of 2^level pushes for each set bit of count_
  uint64_t count_ = 0;
};

}  // namespace torchops
