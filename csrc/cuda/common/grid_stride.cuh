// For a kernel whose threads stride over a list of items.
#pragma once

#include "core/numeric/portable.h"
#include "cuda/common/launch.cuh"

namespace torchops::cuda {

inline constexpr int kStrideThreads = 256;

inline Grid grid_for(int64_t threads) {
  return {static_cast<unsigned>(lesser<int64_t>(ceil_div(threads, kStrideThreads), 1 << 20)),
          kStrideThreads};
}

__device__ inline int64_t first_thread() {
  return int64_t{blockIdx.x} * kStrideThreads + threadIdx.x;
}
__device__ inline int64_t all_threads() { return int64_t{gridDim.x} * kStrideThreads; }

}  // namespace torchops::cuda
