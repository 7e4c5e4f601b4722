#include "core/problem/thresholds.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/scatter/index_keys.h"

namespace torchops::cuda {
namespace {

using thresholds::kElementwisePerThread;
using thresholds::kElementwiseThreads;

constexpr unsigned kLargestBlock = 1024;

__global__ void __launch_bounds__(kLargestBlock)
    write_index_keys(const __grid_constant__ IndexKeysProblem problem, int32_t* flag,
                     bool clears_flag, FaultRecord* record) {
  if (clears_flag) {
    if (threadIdx.x == 0) *flag = 0;
    __syncthreads();
  }
  const int64_t first = int64_t{blockIdx.x} * blockDim.x * kElementwisePerThread + threadIdx.x;
  for (int k = 0; k < kElementwisePerThread; ++k) {
    const int64_t u = first + int64_t{k} * blockDim.x;
    if (u >= problem.updates) return;
    problem.write_key(u, [&](const IndexFault& fault) {
      if (atomicExch(flag, 1) == 0) report_fault(record, fault);
    });
  }
}

}  // namespace

void index_keys(const IndexKeysProblem& problem, int32_t* flag, const Context& context) {
  // A lone block can clear the flag itself, which saves a small call a launch.
  const bool is_lone = problem.updates <= int64_t{kLargestBlock} * kElementwisePerThread;
  if (!is_lone && !problem.continues)
    check(cudaMemsetAsync(flag, 0, sizeof(*flag), context.stream));
  const unsigned threads = is_lone ? kLargestBlock : kElementwiseThreads;
  const auto blocks =
      static_cast<unsigned>(ceil_div(problem.updates, int64_t{threads} * kElementwisePerThread));
  launch<write_index_keys>(context, {blocks, threads}, problem, flag, is_lone && !problem.continues,
                           context.fault);
}

}  // namespace torchops::cuda
