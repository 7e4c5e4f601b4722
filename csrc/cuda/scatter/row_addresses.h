#pragma once

#include "core/problem/strided_scatter.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// Leaves *flag nonzero if an index is bad or the scatter's prior fault is set, and else zero.
void row_addresses(const RowAddresses& addresses, int32_t* flag, const Context& context);

}  // namespace torchops::cuda
