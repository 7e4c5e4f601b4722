#pragma once

#include "core/problem/scatter.h"

namespace torchops {

// An array that is broadcast along leading and trailing dims of a larger one.
struct BroadcastInts {
  IntArray values;
  int64_t run = 1;     // consecutive elements of the larger array that share a value
  int64_t period = 1;  // the number of values

  // The value that goes with element i of the larger array.
  TORCHOPS_INLINE int64_t position(int64_t i) const {
    if (run == 1 && i < period) return i;
    // A 64-bit division would cost more than the element's load and store.
    if (((i | run | period) >> 32) != 0) return i / run % period;
    return static_cast<uint32_t>(i) / static_cast<uint32_t>(run) % static_cast<uint32_t>(period);
  }
};

}  // namespace torchops
