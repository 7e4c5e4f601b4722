// Runs a scatter whose operands do not fold into matrices, at a cost that follows its updates.
#pragma once

#include "core/problem/strided_scatter.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// Raises for a bad index on the CPU, and returns nothing. On CUDA it returns a flag for
// `prior_fault`, which is also set if the scatter's own is.
at::Tensor check_strided_indices(const StridedScatter& scatter, at::Device device);

// The flag's address, or null on the CPU.
inline const int32_t* fault_address(const at::Tensor& flag) {
  return flag.defined() ? flag.const_data_ptr<int32_t>() : nullptr;
}

// The scatter is in place, and has no groups, positions, weights or alpha. Without scratch, it
// works in passes.
void scatter_by_address(const StridedScatter& scatter, at::Device device);

}  // namespace torchops::ops
