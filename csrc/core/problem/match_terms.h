// The terms of the derivatives of a Grouping's amax and amin.
#pragma once

#include "core/numeric/float_format.h"
#include "core/problem/row_lookup.h"
#include "core/problem/term_source.h"

namespace torchops {

// values[s] × (other[s] == own[key]), where s is the update's source row.
template <typename T>
struct MatchTerms {
  using Element = T;
  using Term = T;
  using Result = T;
  enum : uint8_t { kValues, kOther, kOwn };

  struct Update {
    int64_t rows[3];
  };

  Rows matrices[3];
  int64_t span;
  IntArray source_rows;  // if absent, the update's number

  TORCHOPS_INLINE Update locate(int64_t key, int64_t update, int64_t /*column*/) const {
    const int64_t source = look_up_row(source_rows, update);
    return {{source, source, key}};
  }

  // A product, not a choice: as in PyTorch, an infinity or a NaN times zero is NaN.
  TORCHOPS_INLINE T term(const Update&, const T* elements, int64_t /*column*/) const {
    const BitsOf<T> times_zero = is_finite(elements[kValues]) ? 0 : Format<T>::kNan;
    return from_bits<T>(are_equal(elements[kOther], elements[kOwn]) ? to_bits(elements[kValues])
                                                                    : times_zero);
  }

 private:
  TORCHOPS_INLINE static bool are_equal(T a, T b) {
    if constexpr (std::is_floating_point_v<T>) {
      return a == b;
    } else {
      return to_float(a) == to_float(b);
    }
  }
};

}  // namespace torchops
