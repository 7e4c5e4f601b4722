// The terms of the gradients of GATv2's score: the sum over a head's channels of
// attention × leaky_relu(own + other).
#pragma once

#include "core/problem/weighted_terms.h"

namespace torchops {

template <typename T>
struct ScoreTerms {
  using Element = T;
  using Term = MathType<T>;
  using Result = T;

  struct Update {
    int64_t rows[2];
    Term gradient;
  };

  Rows matrices[2];   // own, other
  int64_t span;       // the channels of a head
  IntArray own_rows;  // if absent, the key
  IntArray other_rows;
  HeadWeights<Term> gradients;  // of the scores
  // One for each column, for the gradient of `own`. Null for the gradient of the attention itself.
  const Term* attention;
  Term slope;
  // The type of the rows before they were widened to T, for a float32 attention's gradient.
  DType row_type;

  TORCHOPS_INLINE Update locate(int64_t key, int64_t update, int64_t column) const {
    return {{own_rows ? own_rows[update] : key, other_rows[update]}, gradients.at(update, column)};
  }

  TORCHOPS_INLINE Term term(const Update& update, const T* elements, int64_t column) const {
    const Term own = widened(elements[0]);
    const Term other = widened(elements[1]);
    if (attention == nullptr) return narrowed<T>(update.gradient * hidden(own, other));
    // Narrowing the sum could not change its sign: a sum that small is exact.
    const Term passed = narrowed<T>(update.gradient * attention[column]);
    return own + other > 0 ? passed : narrowed<T>(passed * slope);
  }

 private:
  TORCHOPS_INLINE Term hidden(Term own, Term other) const {
    if constexpr (std::is_same_v<T, float>) {
      if (row_type == DType::Float16) return leaky_sum<Half>(own, other, slope);
      if (row_type == DType::BFloat16) return leaky_sum<BFloat16>(own, other, slope);
    }
    return leaky_sum<T>(own, other, slope);
  }
};

}  // namespace torchops
