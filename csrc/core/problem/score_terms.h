// The terms of the gradients of GATv2's score: the sum over a head's channels of
// attention × leaky_relu(own + other).
#pragma once

#include "core/problem/weighted_terms.h"

namespace torchops {

// Rows are of type T. The gradient of a float32 attention beside 16-bit rows has a wider Out.
template <typename T, typename Out>
struct ScoreTerms {
  using Element = T;
  using Term = MathType<T>;
  using Result = Out;
  enum : uint8_t { kOwn, kOther };

  struct Update {
    int64_t rows[2];
    Term gradient;
  };

  Rows matrices[2];
  int64_t span;  // the channels of a head
  IntArray own_rows, other_rows;
  HeadWeights<Term> gradients;  // of the scores
  // One for each column, for the gradient of `own`, whose groups are its rows. Null for the
  // gradient of the attention itself.
  const Term* attention;
  Term slope;

  TORCHOPS_INLINE Update locate(int64_t key, int64_t update, int64_t column) const {
    return {{attention != nullptr ? key : own_rows[update], other_rows[update]},
            gradients.at(update, column)};
  }

  TORCHOPS_INLINE Term term(const Update& update, const T* elements, int64_t column) const {
    return attention != nullptr
               ? own_term(update.gradient, elements[kOwn], elements[kOther], attention[column])
               : attention_term(update.gradient, elements[kOwn], elements[kOther]);
  }

  TORCHOPS_INLINE Term own_term(Term gradient, T own, T other, Term factor) const {
    const Term passed = narrowed<T>(gradient * factor);
    // Narrowing the sum could not change its sign: a sum that small is exact.
    return narrowed<T>(passed * (widened(own) + widened(other) > 0 ? 1 : slope));
  }

  TORCHOPS_INLINE Term attention_term(Term gradient, T own, T other) const {
    return narrowed<Out>(gradient * leaky_sum<T>(widened(own), widened(other), slope));
  }
};

}  // namespace torchops
