// Every assignment through indices, folded to one form: update u is a row of `columns` units, and
// replaces the target row key(u). Where updates share a key, the last one wins.
#pragma once

#include "core/problem/index_fault.h"
#include "core/problem/scatter.h"
#include "core/problem/strided_map.h"

namespace torchops {

// An index tensor, and the dim of the target that it selects along.
struct AssignIndex {
  IntArray values;
  StridedMap offset_of_update;    // in elements
  StridedMap position_of_update;  // as an error names it
  int64_t slots = 0, target_stride = 0;
  uint32_t key_stride = 0;
};

// Strides and offsets of the target and the source are in bytes. keys and updates × columns are
// positive and below 2^31.
struct AssignProblem {
  static constexpr int kMaxIndices = 4;
  static constexpr int kMaxUnitBytes = 16;

  const char* op = "";  // a static string, for errors
  DType dtype = DType::Float32;
  int unit_bytes = 0;           // a power of two that aligns every access; whole elements
  bool wraps_negative = false;  // an index of -1 names the last slot
  bool order_matters = false;   // updates that share a key may differ
  // After a bad index the caller's own target stays unchanged; a new one is filled with NaN or 0.
  bool in_place = false;

  int64_t updates = 1, keys = 1, columns = 1;
  // So many consecutive columns lie closer together in the target than any two rows.
  int64_t inner_columns = 1;

  char* target = nullptr;
  const char* source = nullptr;            // null: every unit is the start of `value`
  uint64_t value[kMaxUnitBytes / 8] = {};  // one element, repeated

  // The first two are what an update has when all its index values are 0.
  StridedMap key_of_update, target_of_update, source_of_update;
  StridedMap target_of_column, source_of_column;
  StridedMap target_of_key;  // Keys are in the order of the target's memory.

  int index_count = 0;
  AssignIndex indices[kMaxIndices];

  TORCHOPS_INLINE int64_t lowest_value(const AssignIndex& index) const {
    return wraps_negative ? -index.slots : 0;
  }

  // Of the first index whose value for this update is bad. There must be one.
  TORCHOPS_INLINE IndexFault fault_of(uint32_t update) const {
    for (int k = 0;; ++k) {
      const AssignIndex& index = indices[k];
      const int64_t value = index.values[index.offset_of_update(update)];
      const int64_t lowest = lowest_value(index);
      if (value >= lowest && value < index.slots && k + 1 < index_count) continue;
      return {op, FaultKind::Index, value, index.position_of_update(update), lowest, index.slots};
    }
  }
};

}  // namespace torchops
