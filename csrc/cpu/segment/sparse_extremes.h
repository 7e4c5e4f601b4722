// torch.sparse.mm with "amax" or "amin", which PyTorch has for the CPU alone.
#pragma once

#include "core/problem/scatter.h"

namespace torchops::cpu {

// For each row of a checked CSR matrix and each column of `dense`, the first NaN or else the first
// extreme of round(value × element), and the entry that gave it. An empty row gets 0 and `entries`.
struct SparseExtremes {
  DType dtype = DType::Float32;
  bool largest = true;
  int64_t rows = 0, width = 0, entries = 0;
  IntArray offsets, columns;
  const void* values = nullptr;
  Rows dense;
  void* out = nullptr;      // contiguous (rows, width)
  void* winners = nullptr;  // the same, of the type of `columns`
};

void sparse_extremes(const SparseExtremes& problem);

// a[i] = round(a[i] × b[i]), which keeps subnormals even where the caller flushes them.
void multiply_elements(DType dtype, void* a, const void* b, int64_t count);

}  // namespace torchops::cpu
