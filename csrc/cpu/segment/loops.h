// The inner loops over one group's updates. Each sets `lanes` to the reduction of the updates at
// `places`, for `size` columns from `column` on. They copy `terms`, so that no store can change it.
#pragma once

#include "cpu/scatter/reducers.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {

// The terms at the places of a GroupList.
template <typename T>
struct StoredTerms {
  Rows src;
  IntArray order, source_rows;
  const T* weights;
  int64_t last_place;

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

  // Two steps, since the number and weight of a source row are themselves out of order.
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

template <typename Reducer, typename T>
void reduce_group_columns(const Reducer reducer, const StoredTerms<T>& shared_terms, Range places,
                          int64_t column, int64_t size, LanesOf<Reducer> lanes) {
  const StoredTerms<T> terms = shared_terms;
  for (int64_t i = 0; i < size; ++i) {
    auto lane = Reducer::kEmpty;
    // Stands in for an UpwardLane, since one column does not repay a change of mode.
    [[maybe_unused]] SumLane<T> nearest{};
    for (int64_t place = places.begin; place < places.end; ++place) {
      terms.prefetch(place, column + i, 1);
      const int64_t update = terms.update(place);
      const T term = terms.weighted(*terms.row(update, column + i), update);
      if constexpr (kIsUpward<Reducer>) {
        nearest.add(term);
      } else {
        reducer.add(lane, term, update);
      }
    }
    if constexpr (kIsUpward<Reducer>) lane = {nearest.bounded().high, -nearest.bounded().low};
    lanes.store(i, lane);
  }
}

template <typename Reducer, typename T>
TORCHOPS_VECTORIZED void reduce_group_rows(const Reducer reducer,
                                           const StoredTerms<T>& shared_terms, Range places,
                                           int64_t column, int64_t size, LanesOf<Reducer> lanes) {
  const StoredTerms<T> terms = shared_terms;
  alignas(64) T staged[kTileColumns];
  lanes.fill(size, Reducer::kEmpty);
  for (int64_t place = places.begin; place < places.end; ++place) {
    terms.prefetch(place, column, size);
    const int64_t update = terms.update(place);
    const T* row = terms.run(update, column, size, staged);
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < size; ++i) {
      auto lane = lanes.load(i);
      reducer.add(lane, row[i], update);
      lanes.store(i, lane);
    }
  }
}

// reduce_group_rows() for floating-point sums.
template <typename T>
void reduce_group_sums(const StoredTerms<T>& terms, Range places, Range columns,
                       LanesOf<FloatSum<T>> lanes);

// Picks among the three, for at least one place and at most kTileColumns columns.
template <typename Reducer, typename T>
void reduce_group_tile(const Reducer& reducer, const StoredTerms<T>& terms, Range places,
                       Range columns, LanesOf<Reducer> lanes) {
  if (columns.size() < kMinVectorRun) {
    reduce_group_columns(reducer, terms, places, columns.begin, columns.size(), lanes);
  } else if constexpr (kIsFloatSum<Reducer>) {
    reduce_group_sums(terms, places, columns, lanes);
  } else {
    reduce_group_rows(reducer, terms, places, columns.begin, columns.size(), lanes);
  }
}

}  // namespace torchops::cpu
