// The two sources of a segment reduction's terms. Each has a Term and:
//
//   of_group(key, places)  the source to use for that group
//   terms_at(place)        a function from a column to its term, for the exact redo
//   prefetch(place, column, columns)
#pragma once

#include "core/problem/term_source.h"
#include "cpu/scatter/reducers.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {

// The rows of src: by update or through source_rows, and times the weights if there are any.
template <typename T>
struct StoredTerms {
  using Term = T;

  Rows src;
  IntArray order, source_rows;
  const T* weights;
  int64_t last_place;

  TORCHOPS_INLINE const StoredTerms& of_group(int64_t /*key*/, Range /*places*/) const {
    return *this;
  }

  TORCHOPS_INLINE int64_t update(int64_t place) const { return order ? order[place] : place; }

  TORCHOPS_INLINE const T* row(int64_t update, int64_t column) const {
    return src.at<T>(source_rows ? source_rows[update] : update, column);
  }

  TORCHOPS_INLINE T weighted(T element, int64_t update) const {
    if constexpr (kIsFloat<T>) {
      if (weights != nullptr) return rounded_product(weights[update], element);
    }
    return element;
  }

  // The terms of at most kTileColumns columns, side by side: in the source, or else in `staged`.
  TORCHOPS_INLINE const T* run(int64_t update, int64_t column, int64_t size, T* staged) const {
    const T* elements = row(update, column);
    if (src.column_stride != 1) {
      for (int64_t i = 0; i < size; ++i) staged[i] = elements[i * src.column_stride];
      elements = staged;
    }
    if constexpr (kIsFloat<T>) {
      if (weights != nullptr) {
        const T weight = weights[update];
        TORCHOPS_INDEPENDENT
        for (int64_t i = 0; i < size; ++i) {
          // As bits, since a loop that stores a struct does not vectorize.
          const BitsOf<T> term = to_bits(rounded_product(weight, elements[i]));
          memcpy(staged + i, &term, sizeof(T));
        }
        return staged;
      }
    }
    return elements;
  }

  TORCHOPS_INLINE auto terms_at(int64_t place) const {
    const int64_t number = update(place);
    return [this, number, first = row(number, 0)](int64_t column) {
      return weighted(first[column * src.column_stride], number);
    };
  }

  // Looks twice as far ahead for the number of a source row, which must arrive before the row can
  // be asked for.
  TORCHOPS_INLINE void prefetch(int64_t place, int64_t column, int64_t columns) const {
    if (order && source_rows) {
      const int64_t far = update(lesser(place + 2 * kPrefetchRows, last_place));
      __builtin_prefetch(static_cast<const char*>(source_rows.data) +
                         far * (source_rows.wide ? 8 : 4));
    }
    const int64_t near = update(lesser(place + kPrefetchRows, last_place));
    if (weights != nullptr) __builtin_prefetch(weights + near);
    prefetch_row(row(near, column), src.column_stride == 1 ? columns * int64_t{sizeof(T)} : 1);
  }
};

template <typename T>
StoredTerms<T> terms_of(const ScatterProblem& problem, const GroupList& list) {
  return {problem.src, list.groups.order, problem.source_rows,
          static_cast<const T*>(problem.weights), list.groups.offsets[list.count] - 1};
}

// Some places of one group, by some columns.
struct TermBlock {
  IntArray order;
  int64_t key, group_end;
  Range places, columns;

  TORCHOPS_INLINE int64_t update(int64_t place) const { return order ? order[place] : place; }
};

// Terms that a TermSource computes into a buffer. One indirect call fills a whole block, so the
// loops that add them are compiled once for all sources.
template <typename T>
struct StagedTerms {
  using Term = T;

  const ComputedTerms* computed;
  IntArray order;
  int64_t key = 0, group_end = 0;

  StagedTerms of_group(int64_t group_key, Range places) const {
    return {computed, order, group_key, places.end};
  }

  // Row after row, without gaps.
  void stage(Range places, Range columns, T* staged) const {
    computed->stage_on_cpu(computed->source, {order, key, group_end, places, columns}, staged);
  }

  auto terms_at(int64_t place) const {
    return [this, place](int64_t column) {
      T term;
      stage({place, place + 1}, {column, column + 1}, &term);
      return term;
    };
  }

  // stage() does its own.
  void prefetch(int64_t /*place*/, int64_t /*column*/, int64_t /*columns*/) const {}
};

template <typename Terms>
inline constexpr bool kIsStored = std::is_same_v<Terms, StoredTerms<typename Terms::Term>>;

}  // namespace torchops::cpu
