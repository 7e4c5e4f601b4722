#pragma once

#include "core/numeric/portable.h"
#include "cuda/common/launch.cuh"

namespace torchops::cuda {

// For a whole warp: the `value` of the lane whose number differs in the bits of `lane_mask`.
template <typename T>
__device__ __forceinline__ T shuffle_xor(const T& value, int lane_mask) {
  struct Words {
    uint32_t at[sizeof(T) / sizeof(uint32_t)];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_xor_sync(kAllLanes, word, lane_mask);
  return bit_cast<T>(words);
}

}  // namespace torchops::cuda
