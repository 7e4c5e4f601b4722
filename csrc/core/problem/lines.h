// A tensor as lines along one of its dims, for operators that treat each line on its own.
#pragma once

#include "core/numeric/dtype.h"
#include "core/numeric/portable.h"

namespace torchops {

// Elements `stride` apart.
template <typename T>
struct Line {
  T* first;
  int64_t stride;

  TORCHOPS_INLINE T& operator[](int64_t position) const { return first[position * stride]; }
};

// The input of shape (outer, length, inner), all positive, with strides in elements. Line
// o × inner + k runs along the middle dim.
struct Lines {
  DType dtype = DType::Float32;  // not complex
  const void* in = nullptr;
  int64_t outer = 1, length = 1, inner = 1;
  int64_t outer_stride = 0, length_stride = 1, inner_stride = 1;

  TORCHOPS_INLINE int64_t count() const { return outer * inner; }

  template <typename T>
  TORCHOPS_INLINE Line<const T> input(int64_t o, int64_t k) const {
    return {static_cast<const T*>(in) + o * outer_stride + k * inner_stride, length_stride};
  }
};

}  // namespace torchops
