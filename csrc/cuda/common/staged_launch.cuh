// Two ways to spare a small call the gap between one kernel and the next.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <tuple>

#include "cuda/common/launch.cuh"

namespace torchops::cuda {

// How many blocks of `grid` one multiprocessor holds at once. Remembers the last answer.
template <auto kKernel>
unsigned resident_blocks(const Context& context, Grid grid) {
  thread_local std::tuple<int, unsigned, size_t> asked{-1, 0, 0};
  thread_local int blocks = 0;
  const std::tuple question{context.device, grid.threads.x, grid.shared_bytes};
  if (question != asked) {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, grid.threads.x,
                                                        grid.shared_bytes));
    asked = question;
  }
  return blocks;
}

// For a kernel that calls wait_for_grid, whose blocks must all be resident at once. A grid of more
// than one block for each multiprocessor is cut to what fits, so its kernel must stride by gridDim.
template <auto kKernel, typename... Args>
void launch_together(const Context& context, Grid grid, const Args&... args) {
  if (grid.blocks.x == 1) return launch<kKernel>(context, grid, args...);
  if (grid.shared_bytes > 0) allow_all_shared_memory<kKernel>(context);
  const unsigned multiprocessors = context.limits.multiprocessors;
  if (grid.blocks.x > multiprocessors) {
    grid.blocks.x =
        std::min(grid.blocks.x, multiprocessors * resident_blocks<kKernel>(context, grid));
  }
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Args...)>);
  void* arguments[] = {const_cast<Args*>(&args)...};
  check(cudaLaunchCooperativeKernel(kKernel, grid.blocks, grid.threads, arguments,
                                    grid.shared_bytes, context.stream));
}

__device__ __forceinline__ void wait_for_grid() {
  if (gridDim.x == 1) {
    __syncthreads();
  } else {
    cooperative_groups::this_grid().sync();
  }
}

// Code compiled for an older device has no wait in it, even where it runs on a newer one.
template <auto kKernel>
bool can_start_early(const Context& context) {
  static std::atomic<int> versions[64];
  if (context.device >= std::ssize(versions)) return false;
  std::atomic<int>& version = versions[context.device];
  if (version == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kKernel));
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

// For a kernel that calls wait_for_previous_kernel before it touches global memory. Its blocks may
// take their places while that one still runs.
template <auto kKernel, typename... Args>
void launch_early(const Context& context, Grid grid, const Args&... args) {
  if (!can_start_early<kKernel>(context)) return launch<kKernel>(context, grid, args...);
  if (grid.shared_bytes > 0) allow_all_shared_memory<kKernel>(context);
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks,    grid.threads, grid.shared_bytes,
                                  context.stream, &early,       1};
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

}  // namespace torchops::cuda
