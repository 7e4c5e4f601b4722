// Folds the dims of an assignment into the updates, keys and columns of an AssignProblem.
#pragma once

#include <array>

#include "core/problem/assign.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// A dim of the values that are assigned. Strides are in elements. The target's is 0 where only the
// indices say where a value goes.
struct AssignedDim {
  int64_t size = 1, target_stride = 0, source_stride = 0;
  std::array<int64_t, AssignProblem::kMaxIndices> index_strides{};
};

using AssignedDims = c10::SmallVector<AssignedDim, 8>;

// Completes a problem that has its dtype and pointers, and each index's values, slots and
// target_stride. `dims` are in the caller's order, and none is empty. False if the problem is too
// large, or its strides too irregular.
bool fold_assignment(const AssignedDims& dims, AssignProblem& problem);

// Into how many equal runs the updates fall that can share no key, as the rows of a batch do.
int64_t independent_slices(const AssignedDims& dims);

}  // namespace torchops::ops
