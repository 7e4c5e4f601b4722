// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "cuda/common/context.h"

namespace torchops::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("torchops: CUDA error: ") + cudaGetErrorString(status));
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

// Lets kKernel use all the shared memory of the device, once per device.
template <auto kKernel>
void allow_all_shared_memory(const Context& context) {
  static std::atomic<uint64_t> allowed{0};
  const uint64_t bit = context.device < 64 ? uint64_t{1} << context.device : 0;
  if ((allowed.load(std::memory_order_acquire) & bit) != 0) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kKernel));
  check(cudaFuncSetAttribute(
      kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
      context.limits.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes)));
  allowed.fetch_or(bit, std::memory_order_release);
}

template <auto kKernel, typename... Args>
void launch(const Context& context, Grid grid, const Args&... args) {
  if (grid.shared_bytes > 0) allow_all_shared_memory<kKernel>(context);
  kKernel<<<grid.blocks, grid.threads, grid.shared_bytes, context.stream>>>(args...);
  check(cudaGetLastError());
}

}  // namespace torchops::cuda
