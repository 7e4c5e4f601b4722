// A block takes one sequence back through time, with its threads across the states.
#include "cuda/common/launch.cuh"
#include "cuda/loss/loss.h"

namespace torchops::cuda {
namespace {

constexpr int kMaxThreads = 1024;

template <typename T>
__global__ __launch_bounds__(kMaxThreads) void run_sequences(
    const __grid_constant__ CtcProblem problem) {
  __shared__ T near_beta[2 * kMaxThreads];
  T* far_beta = static_cast<T*>(problem.log_beta) + 2 * problem.states * blockIdx.x;
  const CtcSequence<T> sequence(problem, blockIdx.x,
                                problem.states <= kMaxThreads ? near_beta : far_beta);
  for (int64_t state = threadIdx.x; state < problem.states; state += blockDim.x) {
    sequence.start(state);
  }
  for (int64_t time = threadIdx.x; time < problem.times; time += blockDim.x) sequence.mark(time);
  __syncthreads();

  const int first = threadIdx.x;
  const bool skips = sequence.may_skip(first);
  auto ahead = sequence.inputs(problem.times - 1, first);
  for (int64_t time = problem.times; time-- > 0;) {
    const auto inputs = ahead;
    ahead = sequence.inputs(time - 1, first);
    if (first < problem.states) sequence.step(time, first, inputs, skips);
    for (int64_t state = first + blockDim.x; state < problem.states; state += blockDim.x) {
      sequence.step(time, state, sequence.inputs(time, state), sequence.may_skip(state));
    }
    __syncthreads();
  }
}

}  // namespace

void ctc_posteriors(const CtcProblem& problem, const Context& context) {
  const Grid grid{dim3(problem.batch),
                  dim3(lesser<int64_t>(round_up(problem.states, kWarp), kMaxThreads))};
  if (problem.dtype == DType::Float64) return launch<run_sequences<double>>(context, grid, problem);
  launch<run_sequences<float>>(context, grid, problem);
}

}  // namespace torchops::cuda
