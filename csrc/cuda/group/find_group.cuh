#pragma once

#include <cstdint>

namespace torchops::cuda {

// The group that holds `place`. A search for each place takes the same time however the groups'
// lengths are skewed.
template <typename Offsets>
__device__ __forceinline__ int64_t find_group(Offsets offsets, int64_t groups, int64_t place) {
  int64_t low = 0;
  int64_t high = groups;
  while (high - low > 1) {
    const int64_t middle = (low + high) >> 1;
    if (offsets[middle] <= place) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace torchops::cuda
