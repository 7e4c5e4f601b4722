// A scatter whose operands have any strides, and whose keys are computed from any number of index
// tensors. It takes divisions that a ScatterProblem does not, but never needs a copy.
#pragma once

#include "core/problem/index_fault.h"
#include "core/problem/scatter.h"
#include "core/problem/strides.h"

namespace torchops {

// Element `offset` of an array of any integer type.
TORCHOPS_INLINE int64_t integer_at(const void* values, DType type, int64_t offset) {
  switch (type) {
    case DType::UInt8:
      return static_cast<const uint8_t*>(values)[offset];
    case DType::Int8:
      return static_cast<const int8_t*>(values)[offset];
    case DType::Int16:
      return static_cast<const int16_t*>(values)[offset];
    case DType::UInt16:
      return static_cast<const uint16_t*>(values)[offset];
    case DType::Int32:
      return static_cast<const int32_t*>(values)[offset];
    case DType::UInt32:
      return static_cast<const uint32_t*>(values)[offset];
    default:
      return static_cast<const int64_t*>(values)[offset];
  }
}

struct StridedRows {
  void* data = nullptr;
  Strides rows;
  int64_t column_stride = 1;

  template <typename T>
  TORCHOPS_INLINE T* row(int64_t number) const {
    return static_cast<T*>(data) + rows.offset(number);
  }
};

// Each update has one value of it, in [lowest, size). A negative value counts from the end.
struct StridedIndex {
  const char* op = "";  // a static string, for errors
  const void* values = nullptr;
  DType dtype = DType::Int64;
  Strides by_update;
  int64_t lowest = 0, size = 0;
  int64_t key_stride = 0;
};

// Members with the name of one in ScatterProblem mean the same. The sizes are positive.
struct StridedScatter {
  static constexpr int kMaxIndices = 8;

  const char* op = "";
  DType dtype = DType::Float32;
  ScatterReduce reduce = ScatterReduce::Sum;
  bool include_self = true;
  bool in_place = false;
  int64_t updates = 1, keys = 1, width = 1;

  // An update's key adds up its indices and its own place along the dims that are not indexed.
  int index_count = 0;
  StridedIndex indices[kMaxIndices];
  Strides sliced;
  Groups groups;

  StridedRows src, self, out;
  IntArray source_rows;
  const void* weights = nullptr;
  // For a Sum, the factor of every weight, or else of every element. An imaginary part takes the
  // columns in pairs.
  Complex<double> alpha{1, 0};
  int64_t integer_alpha = 1;

  int64_t* positions = nullptr;
  int64_t length = 0, inner = 1;  // update u has the position u / inner % length

  const int32_t* prior_fault = nullptr;

  // A bad index counts as 0, so that the key stays in range, and goes to on_fault(IndexFault).
  template <typename OnFault>
  TORCHOPS_INLINE int64_t key(int64_t update, const OnFault& on_fault) const {
    int64_t total = sliced.offset(update);
    for (int i = 0; i < index_count; ++i) {
      const StridedIndex& index = indices[i];
      const int64_t value = integer_at(index.values, index.dtype, index.by_update.offset(update));
      if (value < index.lowest || value >= index.size) {
        on_fault(IndexFault{index.op, FaultKind::Index, value,
                            index.by_update.stored_position(update), index.lowest, index.size});
        continue;
      }
      total += (value < 0 ? value + index.size : value) * index.key_stride;
    }
    return total;
  }
};

// Checks a scatter's indices, and lists where each update's rows lie. With those lists as its index
// and source rows, a ScatterProblem reaches the rows without a copy.
struct RowAddresses {
  // Entry u is the offset of a row, over `unit`. Without data, nothing is listed.
  struct List {
    void* data = nullptr;
    bool wide = false;
    int64_t unit = 1;

    TORCHOPS_INLINE void set(int64_t update, int64_t offset) const {
      const int64_t address = unit == 1 ? offset : offset / unit;
      if (wide) {
        static_cast<int64_t*>(data)[update] = address;
      } else {
        static_cast<int32_t*>(data)[update] = static_cast<int32_t>(address);
      }
    }
  };

  StridedScatter scatter;
  List targets, sources;

  template <typename OnFault>
  TORCHOPS_INLINE void write(int64_t update, const OnFault& on_fault) const {
    const int64_t key = scatter.key(update, on_fault);
    if (targets.data != nullptr) targets.set(update, scatter.out.rows.offset(key));
    if (sources.data != nullptr) sources.set(update, scatter.src.rows.offset(update));
  }
};

}  // namespace torchops
