// Sums of gathered and weighted rows, for bags and sparse products. The rows are never stored.
#pragma once

#include "ops/grouping/segments.h"

namespace torchops::ops::patch {

// Updates that are grouped by `offsets`, or, where that is undefined, not yet grouped: then update
// u goes to the slot keys[u].
struct RowTerms : GroupedUpdates {
  at::Tensor keys;
  int64_t slots = 0;
};

// reduce_groups, for either kind of terms. `table` is a matrix.
at::Tensor reduce_terms(const at::Tensor& table, const RowTerms& terms,
                        const ScatterOptions& options, const at::Tensor& self = {},
                        at::Tensor* positions = nullptr);

// check_source_rows, then reduce_terms. It saves two launches where the kernel that groups the
// terms can check them too.
at::Tensor check_and_reduce_terms(const char* source_op, const at::Tensor& table, RowTerms terms,
                                  const ScatterOptions& options, const at::Tensor& self = {});

}  // namespace torchops::ops::patch
