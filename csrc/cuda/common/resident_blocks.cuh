#pragma once

namespace torchops::cuda {

// For __launch_bounds__: `wanted` blocks of `threads`, or as many as a multiprocessor can hold.
constexpr int resident_blocks(int threads, int wanted) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  constexpr int kMostThreads = 1024;
#else
  constexpr int kMostThreads = 1536;
#endif
  return wanted * threads <= kMostThreads ? wanted : kMostThreads / threads;
}

}  // namespace torchops::cuda
