// The inner loops over one group's updates. Each sets `lanes` to the reduction of the updates at
// `places`, for `size` columns from `column` on. They copy `terms`, so that no store can change it.
#pragma once

#include "cpu/scatter/reducers.h"
#include "cpu/segment/terms.h"

namespace torchops::cpu {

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

// Picks among the loops above, for at least one place and at most kTileColumns columns.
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

// The same for computed terms, which are only ever summed.
template <typename Term>
void sum_staged_terms(const StagedTerms<Term>& terms, Range places, Range columns,
                      LanesOf<FloatSum<Term>> lanes);

template <typename T, typename Term>
void reduce_group_tile(const FloatSum<T>& /*reducer*/, const StagedTerms<Term>& terms, Range places,
                       Range columns, LanesOf<FloatSum<T>> lanes) {
  sum_staged_terms(terms, places, columns, lanes);
}

}  // namespace torchops::cpu
