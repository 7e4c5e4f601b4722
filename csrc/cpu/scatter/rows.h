// Moves rows without looking at their values.
#pragma once

#include "core/problem/scatter.h"
#include "cpu/common/lanes.h"

namespace torchops::cpu {

// Calls visitor(U{}) with a plain type as wide as `type`.
template <typename Visitor>
decltype(auto) visit_storage(DType type, Visitor&& visitor) {
  return type == DType::Complex128 ? visitor(Complex<uint64_t>{}) : visit_bits(type, visitor);
}

// A source without data gives zeros.
template <typename T>
TORCHOPS_INLINE void copy_row(const Rows& from, int64_t from_row, const Rows& to, int64_t to_row,
                              int64_t width) {
  T* target = to.at<T>(to_row, 0);
  const T* source = from.data == nullptr ? nullptr : from.at<T>(from_row, 0);
  if (width == 1) {
    *target = source == nullptr ? T{} : *source;
  } else if (source == nullptr) {
    for (int64_t i = 0; i < width; ++i) target[i * to.column_stride] = T{};
  } else if (from.column_stride == 1 && to.column_stride == 1) {
    memcpy(target, source, width * sizeof(T));
  } else {
    for (int64_t i = 0; i < width; ++i) {
      target[i * to.column_stride] = source[i * from.column_stride];
    }
  }
}

// Copies the row from_row(i) to the row to_row(i), for each i < count.
template <typename T, typename FromRow, typename ToRow>
void copy_rows(const Rows from, FromRow from_row, const Rows to, ToRow to_row, int64_t count,
               int64_t width) {
  if (width == 1 && from.data != nullptr) {
    for (int64_t i = 0; i < count; ++i) *to.at<T>(to_row(i), 0) = *from.at<T>(from_row(i), 0);
    return;
  }
  for (int64_t i = 0; i < count; ++i) copy_row<T>(from, from_row(i), to, to_row(i), width);
}

// Whether the rows follow one another without gaps, as one run of elements.
inline bool is_one_run(const Rows& rows, int64_t width) {
  return rows.data == nullptr ||
         (rows.row_stride == width && (width == 1 || rows.column_stride == 1));
}

// How many rows ahead of the one in use a loop asks for.
inline constexpr int64_t kPrefetchRows = 8;

}  // namespace torchops::cpu
