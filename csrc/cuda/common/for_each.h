#pragma once

#include "cuda/common/context.h"

namespace torchops::cuda {

// Calls items(i) for each i in [0, count), which is not empty. Defined in for_each.cuh; instantiate
// it for `Items` in one .cu file.
template <typename Items>
void for_each(const Items& items, int64_t count, const Context& context);

}  // namespace torchops::cuda
