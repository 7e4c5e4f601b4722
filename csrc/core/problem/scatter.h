// Every scatter, folded to one form: update u is a row of `width` elements, and it joins the
// target row key(u).
#pragma once

#include "core/numeric/dtype.h"
#include "core/numeric/portable.h"

namespace torchops {

// An int32 or int64 array.
struct IntArray {
  const void* data = nullptr;
  bool wide = false;

  TORCHOPS_INLINE explicit operator bool() const { return data != nullptr; }

  TORCHOPS_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// A matrix with strides in elements. The strides of an input may be 0.
struct Rows {
  void* data = nullptr;
  int64_t row_stride = 0, column_stride = 1;

  template <typename T>
  TORCHOPS_INLINE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
};

// An index of shape (outer, length, inner) that scatters along its middle dim into `slots`.
// Update (o, i, k) has the number u = (o × length + i) × inner + k, and the key
// (o × slots + index[o, i, k]) × inner + k. Trailing dims along which the index is expanded
// belong to the problem's width instead.
struct ScatterIndex {
  IntArray values;
  int64_t outer = 1, length = 0, inner = 1;
  int64_t outer_stride = 0, length_stride = 1, inner_stride = 0;
  int64_t slots = 0;

  TORCHOPS_INLINE int64_t updates() const { return outer * length * inner; }
  TORCHOPS_INLINE int64_t keys() const { return outer * slots * inner; }
  TORCHOPS_INLINE bool is_flat() const { return outer == 1 && inner == 1; }
};

// Updates grouped by key beforehand: key g has order[offsets[g]] ... order[offsets[g + 1] - 1],
// ascending. Without `order`, it has the updates offsets[g] ... offsets[g + 1] - 1.
struct Groups {
  IntArray offsets, order;
};

// ArgMax and ArgMin give the first NaN or else the first extreme, with its position.
enum class ScatterReduce : uint8_t { Sum, Mean, Prod, Amax, Amin, Set, ArgMax, ArgMin };

struct ComputedTerms;  // in term_source.h

// out[g] = reduce(self[g] if included, the updates with key g), or self[g] where there are none.
// updates(), keys() and width are all positive.
struct ScatterProblem {
  const char* op = "";  // a static string, for errors
  // Complex only with Prod: any other complex scatter is a real one of twice the width.
  // Bool takes Sum, Mean and Amax as `or`, Prod and Amin as `and`.
  DType dtype = DType::Float32;
  ScatterReduce reduce = ScatterReduce::Sum;
  bool include_self = true;
  int64_t width = 1;

  // With `groups`, the index is flat, gives the sizes alone, and needs no values.
  ScatterIndex index;
  Groups groups;

  Rows src;
  Rows self;  // no data: zeros; may be `out`
  Rows out;
  // After a bad index the caller's own target stays unchanged; a new one is filled with NaN or 0.
  bool in_place = false;
  // CUDA only: a device flag; nonzero means that an earlier check failed, as a bad index would.
  const int32_t* prior_fault = nullptr;

  // If given, update u reads the row source_rows[u] of src, and its term, for a floating-point Sum
  // or Mean, is round(weights[u] × element).
  IntArray source_rows;
  const void* weights = nullptr;
  // If 0, the caller has checked source_rows. Else the CUDA kernels check them against this
  // limit, and the offsets of `groups` too, and an error names source_op.
  int64_t source_limit = 0;
  const char* source_op = "";

  // ArgMax and ArgMin: contiguous (keys, width). Gets the winner's i, or index.length where
  // `self` wins or nothing arrives.
  int64_t* positions = nullptr;

  // For a floating-point Sum or Mean: the terms, in place of src, source_rows and weights.
  const ComputedTerms* computed = nullptr;
};

// The transpose of a scatter: out[u] = table[key(u)]. updates() and width are positive, and the
// type is not complex.
struct TakeProblem {
  const char* op = "";
  DType dtype = DType::Float32;
  int64_t width = 1;
  ScatterIndex index;
  Rows table, out;
};

}  // namespace torchops
