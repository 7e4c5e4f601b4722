// Reading CSR offsets as groups.
#pragma once

#include "core/problem/index_fault.h"
#include "core/problem/scatter.h"

namespace torchops {

TORCHOPS_INLINE int64_t offset_before(IntArray offsets, int64_t position) {
  return position == 0 ? 0 : offsets[position - 1];
}

// Whether the offset decreases or leaves [0, updates]. After an offset that is out of range itself,
// that one is the fault.
TORCHOPS_INLINE bool is_bad_offset(IntArray offsets, int64_t position, int64_t updates) {
  const int64_t previous = offset_before(offsets, position);
  const int64_t value = offsets[position];
  return previous >= 0 && previous <= updates && (value < previous || value > updates);
}

TORCHOPS_INLINE IndexFault offset_fault(const char* op, IntArray offsets, int64_t position,
                                        int64_t updates) {
  const int64_t lowest = offset_before(offsets, position);
  return {op, FaultKind::Offset, offsets[position], position, lowest, updates + 1};
}

// Turns `rows` contiguous rows of `length` > 0 offsets, each over `count` updates of its own, into
// one list of groups. With `open_ends` a row gains a group at each end; otherwise it must run from
// 0 to `count`.
struct OffsetsProblem {
  const char* op = "";
  IntArray values;
  int64_t rows = 1, length = 1, count = 0;
  bool open_ends = false;

  // groups() + 1 offsets and updates() keys.
  void* offsets = nullptr;
  void* keys = nullptr;
  bool wide = false;

  TORCHOPS_INLINE int64_t groups_per_row() const { return open_ends ? length + 1 : length - 1; }
  TORCHOPS_INLINE int64_t groups() const { return rows * groups_per_row(); }
  TORCHOPS_INLINE int64_t updates() const { return rows * count; }

  // False, with `fault` filled in, if the value at `position` is bad.
  TORCHOPS_INLINE bool check(int64_t position, IndexFault& fault) const {
    const int64_t column = rows == 1 ? position : position % length;
    const int64_t previous = column == 0 ? 0 : values[position - 1];
    // A previous value that is itself too large is the one to report.
    const int64_t lowest = previous > count ? 0 : greater<int64_t>(previous, 0);
    const int64_t value = values[position];
    // A lone offset is both the first and the last, and is held to one rule at a time.
    if (!open_ends && column == 0 && value != 0) {
      fault = {op, FaultKind::FirstOffset, value, position, 0, 1};
    } else if (!open_ends && column == length - 1) {
      fault = {op, FaultKind::LastOffset, value, position, count, count + 1};
    } else {
      fault = {op, FaultKind::Offset, value, position, lowest, count + 1};
    }
    return value >= fault.lowest && value < fault.limit;
  }

  // In [0, updates()] whatever the values are.
  TORCHOPS_INLINE int64_t start_of(int64_t group) const {
    if (group == groups()) return updates();
    const int64_t row = rows == 1 ? 0 : group / groups_per_row();
    const int64_t column = group - row * groups_per_row() - static_cast<int64_t>(open_ends);
    const int64_t start = column < 0 ? 0 : values[row * length + column];
    return row * count + lesser(greater<int64_t>(start, 0), count);
  }

  TORCHOPS_INLINE void write(void* array, int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(array)[i] = value;
    } else {
      static_cast<int32_t*>(array)[i] = static_cast<int32_t>(value);
    }
  }
};

}  // namespace torchops
