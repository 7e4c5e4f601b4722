// Keeps a scatter's copies small. An operand that does not fold is copied, and so are terms that
// are scaled; these routes take the calls for which that would be out of proportion.
#pragma once

#include "ops/scatter/fold.h"
#include "ops/scatter/from_tensors.h"

namespace torchops::ops {

// The arguments of scatter_into(). The index is not empty.
struct ScatterOperands {
  const at::Tensor& out;
  const at::Tensor& self;
  int64_t dim;
  const at::Tensor& index;
  const at::Tensor& src;
  const ScatterOptions& options;
  const ScatterExtras& extras;
  bool in_place;
};

// Whether copying a target in and out would cost an in-place call more than its updates do.
bool dwarfs_updates(int64_t target_elements, int64_t update_elements);

// Whether the segment kernels apply alpha, as a weight for each row.
bool scales_by_weights(const ScatterOperands& call, const Folding& folding);

// Each of these returns false, having done nothing, for a call that it does not take.

// Takes any call for which `folding` would copy too much.
bool try_scatter_with_small_copies(const ScatterOperands& call, const Folding& folding);

bool try_scatter_in_passes(const ScatterOperands& call);

}  // namespace torchops::ops
