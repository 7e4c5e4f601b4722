// One pass that multiplies by a scalar or divides by counts.
#include "core/problem/thresholds.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/rescale.h"

namespace torchops::cuda {
namespace {

using thresholds::kElementwisePerThread;
using thresholds::kElementwiseThreads;

template <typename T>
__global__ void rescale_elements(const RescaleProblem problem, T multiplier) {
  const int64_t first =
      int64_t{blockIdx.x} * kElementwiseThreads * kElementwisePerThread + threadIdx.x;
  T values[kElementwisePerThread];
#pragma unroll
  for (int k = 0; k < kElementwisePerThread; ++k) {
    const int64_t i = lesser(first + k * kElementwiseThreads, problem.size - 1);
    values[k] = static_cast<const T*>(problem.values)[i];
  }
  const BroadcastInts& counts = problem.counts;
#pragma unroll
  for (int k = 0; k < kElementwisePerThread; ++k) {
    const int64_t i = first + k * kElementwiseThreads;
    if (i >= problem.size) return;
    static_cast<T*>(problem.out)[i] =
        counts.values ? rounded_quotient(values[k], counts.values[counts.position(i)])
                      : rounded_product(multiplier, values[k]);
  }
}

}  // namespace

void rescale(const RescaleProblem& problem, const Context& context) {
  const auto blocks =
      static_cast<unsigned>(ceil_div(problem.size, kElementwiseThreads * kElementwisePerThread));
  visit_float(problem.dtype, [&]<typename T>(T) {
    launch<rescale_elements<T>>(context, {blocks, kElementwiseThreads}, problem,
                                round_to<T>(problem.multiplier));
  });
}

}  // namespace torchops::cuda
