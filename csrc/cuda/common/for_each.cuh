#pragma once

#include "cuda/common/for_each.h"
#include "cuda/common/grid_stride.cuh"

namespace torchops::cuda {

template <typename Items>
__global__ void __launch_bounds__(kStrideThreads)
    run_items(const __grid_constant__ Items items, int64_t count) {
  for (int64_t i = first_thread(); i < count; i += all_threads()) items(i);
}

template <typename Items>
void for_each(const Items& items, int64_t count, const Context& context) {
  launch<run_items<Items>>(context, grid_for(count), items, count);
}

}  // namespace torchops::cuda
