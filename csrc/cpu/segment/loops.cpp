#include "cpu/segment/loops.h"

namespace torchops::cpu {
namespace {

template <typename T>
using SumLanes = LanesOf<FloatSum<T>>;

constexpr int kRowsAtOnce = 4;

// Adds kRows rows to each lane while it is in a register. With kClears, the lanes start empty.
template <int kRows, bool kClears, typename T, typename RowAt>
TORCHOPS_INLINE void add_rows(RowAt row_at, int64_t size, SumLanes<T> lanes) {
  const T* rows[kRows];
  for (int k = 0; k < kRows; ++k) rows[k] = row_at(k);
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) {
    auto lane = kClears ? FloatSum<T>::kEmpty : lanes.load(i);
#pragma GCC unroll 4
    for (int k = 0; k < kRows; ++k) FloatSum<T>{}.add(lane, rows[k][i], 0);
    lanes.store(i, lane);
  }
}

// For contiguous rows without weights.
template <typename T>
TORCHOPS_WIDE_LANE_KERNEL void add_plain_rows(const StoredTerms<T>& shared_terms, Range places,
                                              Range columns, SumLanes<T> lanes) {
  const StoredTerms<T> terms = shared_terms;
  int64_t place = places.begin;
  const int64_t size = columns.end - columns.begin;
  const auto row = [&](int k) __attribute__((always_inline)) {
    terms.prefetch(place + k, columns.begin, size);
    return terms.row(terms.update(place + k), columns.begin);
  };
  add_rows<1, true, T>(row, size, lanes);
  for (++place; place + kRowsAtOnce <= places.end; place += kRowsAtOnce) {
    add_rows<kRowsAtOnce, false, T>(row, size, lanes);
  }
  for (; place < places.end; ++place) add_rows<1, false, T>(row, size, lanes);
}

template <typename T>
TORCHOPS_WIDE_LANE_KERNEL void stage_rows(const StoredTerms<T>& shared_terms, Range places,
                                          Range columns, T* staged) {
  const StoredTerms<T> terms = shared_terms;
  const int64_t size = columns.end - columns.begin;
  for (int64_t place = places.begin; place < places.end; ++place, staged += size) {
    terms.prefetch(place, columns.begin, size);
    terms.run(terms.update(place), columns.begin, size, staged);
  }
}

template <typename T>
void stage_rows(const StagedTerms<T>& terms, Range places, Range columns, T* staged) {
  terms.stage(places, columns, staged);
}

template <typename T>
TORCHOPS_WIDE_LANE_KERNEL void add_dense_rows(const T* rows, int64_t count, int64_t size,
                                              bool clears, SumLanes<T> lanes) {
  if (clears) lanes.fill(size, {});
  const auto row = [&](int k) { return rows + k * size; };
  for (; count >= kRowsAtOnce; count -= kRowsAtOnce, rows += kRowsAtOnce * size) {
    add_rows<kRowsAtOnce, false, T>(row, size, lanes);
  }
  for (; count > 0; --count, rows += size) add_rows<1, false, T>(row, size, lanes);
}

// Terms are computed while rounding to nearest, so a buffer of them is filled before each change of
// the rounding mode.
template <typename Terms, typename T = typename Terms::Term>
void add_staged_rows(const Terms& terms, Range places, Range columns, SumLanes<T> lanes) {
  constexpr int64_t kStaged = 2 * kTileColumns;
  alignas(64) T staged[kStaged];
  const int64_t step = kStaged >> bit_width(columns.size() - 1);
  for (int64_t first = places.begin; first < places.end; first += step) {
    const int64_t rows = lesser(step, places.end - first);
    stage_rows(terms, {first, first + rows}, columns, staged);
    [[maybe_unused]] const typename FloatSum<T>::Arithmetic arithmetic{};
    add_dense_rows(staged, rows, columns.size(), first == places.begin, lanes);
  }
}

}  // namespace

template <typename T>
void reduce_group_sums(const StoredTerms<T>& terms, Range places, Range columns,
                       LanesOf<FloatSum<T>> lanes) {
  if (terms.weights == nullptr && terms.src.column_stride == 1) {
    [[maybe_unused]] const typename FloatSum<T>::Arithmetic arithmetic{};
    return add_plain_rows(terms, places, columns, lanes);
  }
  if constexpr (kIsUpward<FloatSum<T>>) {
    add_staged_rows(terms, places, columns, lanes);
  } else {
    reduce_group_rows(FloatSum<T>{}, terms, places, columns.begin, columns.size(), lanes);
  }
}

template void reduce_group_sums(const StoredTerms<Half>&, Range, Range, SumLanes<Half>);
template void reduce_group_sums(const StoredTerms<BFloat16>&, Range, Range, SumLanes<BFloat16>);
template void reduce_group_sums(const StoredTerms<float>&, Range, Range, SumLanes<float>);
template void reduce_group_sums(const StoredTerms<double>&, Range, Range, SumLanes<double>);

template <typename Term>
void sum_staged_terms(const StagedTerms<Term>& terms, Range places, Range columns,
                      LanesOf<FloatSum<Term>> lanes) {
  add_staged_rows(terms, places, columns, lanes);
}

template void sum_staged_terms(const StagedTerms<Half>&, Range, Range, SumLanes<Half>);
template void sum_staged_terms(const StagedTerms<BFloat16>&, Range, Range, SumLanes<BFloat16>);
template void sum_staged_terms(const StagedTerms<float>&, Range, Range, SumLanes<float>);
template void sum_staged_terms(const StagedTerms<double>&, Range, Range, SumLanes<double>);

}  // namespace torchops::cpu
