// The terms of a sum of rows with a weight for each head.
#pragma once

#include "core/numeric/divisor.h"
#include "core/problem/edge_arithmetic.h"
#include "core/problem/row_lookup.h"
#include "core/problem/term_source.h"

namespace torchops {

// A contiguous (updates, heads) beside rows of (heads, channels).
template <typename Weight>
struct HeadWeights {
  const Weight* values;
  int64_t heads;
  Divisor by_channels;

  TORCHOPS_INLINE Weight at(int64_t update, int64_t column) const {
    return values[update * heads + by_channels.divide(column)];
  }
};

// weight × element, rounded to T. Both factors come widened, so that one kernel serves each mix of
// 16-bit and float32 operands.
template <typename T>
struct WeightedTerms {
  using Element = MathType<T>;
  using Term = Element;
  using Result = T;

  struct Update {
    int64_t rows[1];
    Element weight;
  };

  Rows matrices[1];
  int64_t span;          // the channels of a head
  IntArray source_rows;  // if absent, the update's number
  HeadWeights<Element> weights;

  TORCHOPS_INLINE Update locate(int64_t /*key*/, int64_t update, int64_t column) const {
    return {{look_up_row(source_rows, update)}, weights.at(update, column)};
  }

  TORCHOPS_INLINE Term term(const Update& update, const Element* elements,
                            int64_t /*column*/) const {
    return narrowed<T>(update.weight * elements[0]);
  }
};

}  // namespace torchops
