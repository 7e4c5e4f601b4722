// For each update and head, a sum over the channels of two rows: their dot product, or GATv2's
// score.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/numeric/float_interval.h"
#include "core/problem/edge_arithmetic.h"
#include "core/problem/row_lookup.h"

namespace torchops {

// One operand of a DotProblem: update u reads the row rows[u], or without `rows` the row u.
struct DotSide {
  Rows matrix;
  IntArray rows;
  int64_t size = 0;

  TORCHOPS_INLINE int64_t row_of(int64_t update) const {
    return checked(look_up_row(rows, update));
  }

  // -1 for a row that is out of range.
  TORCHOPS_INLINE int64_t checked(int64_t row) const { return row >= 0 && row < size ? row : -1; }
};

// out[u, h] = the sum of the terms in the columns of head h, or NaN for a row out of range. The
// type is floating-point, and count, heads and channels are positive.
struct DotProblem {
  DType dtype = DType::Float32;  // of the rows
  int64_t count = 0, heads = 1, channels = 1;
  DotSide a, b;
  IntArray order;  // if given, the order in which to visit the updates; it only saves time
  // If given, one of the rows' MathType for each column, and a term is
  // attention × leaky_relu(a + b) instead of a × b.
  const void* attention = nullptr;
  double slope = 0;
  // Beside 16-bit rows, the terms and the result may be float32. Wide terms need a wide result.
  bool has_wide_terms = false, has_wide_result = false;
  void* out = nullptr;
};

// The arithmetic of a DotProblem on rows of type T. kIsScore says that it has an attention.
template <typename T, bool kIsScore>
class DotFormula {
 public:
  using Element = T;
  using Term = MathType<T>;
  static constexpr bool kHasAttention = kIsScore;

  TORCHOPS_INLINE explicit DotFormula(const DotProblem& problem)
      : problem_(problem),
        attention_(static_cast<const Term*>(problem.attention)),
        slope_(static_cast<Term>(problem.slope)),
        has_wide_terms_(problem.has_wide_terms) {}

  TORCHOPS_INLINE const Term* attention() const { return attention_; }
  TORCHOPS_INLINE Term attention_at(int64_t column) const {
    return kIsScore ? attention_[column] : 0;
  }

  TORCHOPS_INLINE Term term(T a, T b, Term attention) const {
    if constexpr (kIsScore) {
      const Term product = leaky_sum<T>(widened(a), widened(b), slope_) * attention;
      return has_wide_terms_ ? product : narrowed<T>(product);
    } else {
      return narrowed<T>(widened(a) * widened(b));
    }
  }

  TORCHOPS_INLINE Term term_at(int64_t a_row, int64_t b_row, int64_t column) const {
    return term(*problem_.a.matrix.at<T>(a_row, column), *problem_.b.matrix.at<T>(b_row, column),
                attention_at(column));
  }

  // Writes one result from the interval of its terms, or exactly where that proves nothing.
  TORCHOPS_INLINE void store(const FastSum<Term>& sum, int64_t update, int64_t head, int64_t a_row,
                             int64_t b_row) const {
    if constexpr (sizeof(T) == 2) {
      if (!problem_.has_wide_result) {
        return store_as<T>(bit_cast<FastSum<T>>(sum), update, head, a_row, b_row);
      }
    }
    store_as<Term>(sum, update, head, a_row, b_row);
  }

 private:
  template <typename Result>
  TORCHOPS_INLINE void store_as(const FastSum<Result>& sum, int64_t update, int64_t head,
                                int64_t a_row, int64_t b_row) const {
    Result result = computed_nan<Result>();
    if (a_row >= 0 && b_row >= 0 && !sum.try_round(result)) {
      result = exact_result<Result>(problem_, head, a_row, b_row);
    }
    static_cast<Result*>(problem_.out)[update * problem_.heads + head] = result;
  }

  // Out of line, so that it costs the common path no registers.
  template <typename Result>
  TORCHOPS_OUTLINE static Result exact_result(const DotProblem& problem, int64_t head,
                                              int64_t a_row, int64_t b_row) {
    const DotFormula formula(problem);
    ExactSum<Result> exact{};
    for (int64_t i = 0; i < problem.channels; ++i) {
      exact.add(round_to<Result>(formula.term_at(a_row, b_row, head * problem.channels + i)));
    }
    return exact.round();
  }

  const DotProblem& problem_;
  const Term* attention_;
  Term slope_;
  bool has_wide_terms_;
};

// Calls visitor(std::type_identity<Formula>) with the DotFormula of `problem`.
template <typename Visitor>
void visit_dot_formula(const DotProblem& problem, const Visitor& visitor) {
  visit_float(problem.dtype, [&]<typename T>(T) {
    if (problem.attention != nullptr) {
      visitor(std::type_identity<DotFormula<T, true>>{});
    } else {
      visitor(std::type_identity<DotFormula<T, false>>{});
    }
  });
}

}  // namespace torchops
