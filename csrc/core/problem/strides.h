// Where the elements of a strided tensor lie, for kernels that number them in row-major order.
#pragma once

#include "core/numeric/portable.h"

namespace torchops {

struct Strides {
  static constexpr int kMaxRank = 12;

  int rank = 0;
  int64_t sizes[kMaxRank] = {}, strides[kMaxRank] = {};  // the innermost dim first

  // Adds a dim outside the others, merged with its neighbour where one stride walks both.
  void add_outer(int64_t size, int64_t stride) {
    if (size == 1) return;
    if (rank > 0 && stride == sizes[rank - 1] * strides[rank - 1]) {
      sizes[rank - 1] *= size;
      return;
    }
    sizes[rank] = size;
    strides[rank++] = stride;
  }

  TORCHOPS_INLINE int64_t offset(int64_t i) const {
    int64_t total = 0;
    for (int d = 0; d < rank - 1; ++d) {
      // A 64-bit division would cost more than the element's load.
      const int64_t outer = ((i | sizes[d]) >> 32) != 0
                                ? i / sizes[d]
                                : static_cast<uint32_t>(i) / static_cast<uint32_t>(sizes[d]);
      total += (i - outer * sizes[d]) * strides[d];
      i = outer;
    }
    return rank == 0 ? 0 : total + i * strides[rank - 1];
  }

  // The number of element i when expanded dims are left out.
  TORCHOPS_INLINE int64_t stored_position(int64_t i) const {
    int64_t position = 0;
    int64_t stored = 1;
    for (int d = 0; d < rank; i /= sizes[d++]) {
      if (strides[d] == 0) continue;
      position += i % sizes[d] * stored;
      stored *= sizes[d];
    }
    return position;
  }
};

}  // namespace torchops
