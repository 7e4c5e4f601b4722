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

// A floating-point sum or mean into the contiguous `out`. No argument is empty. With a `source_op`,
// the kernels also check the source rows and any offsets, and terms.fault is undefined.
void sum_terms_on_cuda(const at::Tensor& out, const at::Tensor& table, const RowTerms& terms,
                       const ScatterOptions& options, const at::Tensor& self,
                       const char* source_op);

// A floating-point sum with the weights round(alpha × weight), which are not stored. No argument is
// empty.
at::Tensor sum_scaled_terms_in_passes(const at::Tensor& table, const RowTerms& terms, double alpha,
                                      const char* op, const at::Tensor& self);

// Checks the source rows and any offsets, then calls reduce_terms. It saves launches where the
// kernel that groups the terms can check them too.
at::Tensor check_and_reduce_terms(const char* source_op, const at::Tensor& table, RowTerms terms,
                                  const ScatterOptions& options, const at::Tensor& self = {});

}  // namespace torchops::ops::patch
