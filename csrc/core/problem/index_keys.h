// Turns the index tensors of an index_put into one scatter index: checks each value, wraps the
// negative ones and combines them.
#pragma once

#include "core/problem/broadcast_ints.h"
#include "core/problem/index_fault.h"

namespace torchops {

// A dim of the target, and the coordinate that each update has along it. Without values, the
// coordinate is the position itself.
struct KeyedDim {
  BroadcastInts coordinates;
  int64_t size = 0;
};

// keys[u] numbers the element that update u names, with the last dim running fastest. More than
// kMaxDims dims take further passes that continue from the keys so far.
struct IndexKeysProblem {
  static constexpr int kMaxDims = 8;

  const char* op = "";
  int64_t updates = 0;  // positive
  int dim_count = 0;
  KeyedDim dims[kMaxDims];
  bool continues = false;
  void* keys = nullptr;
  bool wide = false;

  // A bad index counts as 0, so that the key stays in range, and goes to on_fault(IndexFault).
  template <typename OnFault>
  TORCHOPS_INLINE void write_key(int64_t u, const OnFault& on_fault) const {
    int64_t key = continues ? IntArray{keys, wide}[u] : 0;
    for (int d = 0; d < dim_count; ++d) {
      const auto& [coordinates, size] = dims[d];
      const int64_t position = coordinates.position(u);
      int64_t value = coordinates.values ? coordinates.values[position] : position;
      if (value < -size || value >= size) {
        on_fault(IndexFault{op, FaultKind::Index, value, position, -size, size});
        value = 0;
      }
      key = key * size + (value < 0 ? value + size : value);
    }
    if (wide) {
      static_cast<int64_t*>(keys)[u] = key;
    } else {
      static_cast<int32_t*>(keys)[u] = static_cast<int32_t>(key);
    }
  }
};

}  // namespace torchops
