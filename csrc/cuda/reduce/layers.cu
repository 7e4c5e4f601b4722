// Adds a few layers, such as the outputs of a token's experts. A thread loads a 16-byte pack of
// every layer at once and then sums its columns one after another, so its registers hold loads in
// flight and not accumulators.
//
// Chosen when: a sum or mean of float32 or narrower has one reduced axis of at most kMaxLayers, and
// its outputs lie side by side in whole, aligned packs.
#include "cuda/reduce/block.cuh"

namespace torchops::cuda {
namespace {

// Layers past the last are zeros. Returns whether all the results are proved.
template <int kLayers, bool kIsMean, typename T>
__device__ __forceinline__ bool add_layers(const ReduceJob& job, const FloatSum<T, float>& reducer,
                                           Offsets offsets) {
  using Columns = typename FloatSum<T, float>::PackElements;
  const ReduceProblem& problem = job.problem;
  const T* layer = static_cast<const T*>(problem.in) + offsets.in;
  Pack packs[kLayers]{};
#pragma unroll
  for (int i = 0; i < kLayers; ++i, layer += problem.reduced[0].stride) {
    if (i <= kLayers / 2 || i < problem.terms)
      packs[i] = __ldg(reinterpret_cast<const Pack*>(layer));
  }

  const int count = kIsMean ? lesser(static_cast<int>(problem.terms), kLayers) : 1;
  Columns results;
  bool proved = true;
#pragma unroll
  for (int c = 0; c < FloatSum<T, float>::kPackElements; ++c) {
    typename FloatSum<T, float>::State sum{};
#pragma unroll
    for (const Pack& pack : packs) sum.add_real(widened(bit_cast<Columns>(pack).at[c]));
    const Outcome outcome = reducer.template finish_as<T>(job, sum, count);
    results.at[c] = from_bits<T>(outcome.bits);
    proved &= outcome.proved;
  }
  *reinterpret_cast<Columns*>(static_cast<T*>(problem.out) + offsets.out) = results;
  return proved;
}

template <int kLayers, typename T>
__global__ __launch_bounds__(
    kReduceThreads,
    kLayers == kMaxLayers
        ? kReduceBlocksPerMultiprocessor
        : kBriefBlocksPerMultiprocessor) void layers_kernel(const __grid_constant__ ReduceJob job,
                                                            const __grid_constant__
                                                                FloatSum<T, float>
                                                                    reducer) {
  __shared__ RedoMemory<ExactSum<T>> shared;
  const int64_t output = job.first_output() + threadIdx.x * reducer.kPackElements;
  bool proved = true;
  if (output < job.problem.outputs) {
    const Offsets offsets = job.problem.kept.locate(output);
    proved = job.divisor() == 1 ? add_layers<kLayers, false>(job, reducer, offsets)
                                : add_layers<kLayers, true>(job, reducer, offsets);
  }
  if (!__syncthreads_and(proved)) redo_block_outputs<ExactSum<T>>(job, &shared);
}

}  // namespace

void reduce_layers(const ReduceJob& job, const Context& context) {
  visit_float(job.problem.in_type, [&]<typename T>(T) {
    if constexpr (sizeof(T) < sizeof(double)) {
      const Grid grid{job.blocks(), kReduceThreads};
      const FloatSum<T, float> reducer(job);
      static_assert(kMaxLayers == 8);
      if (job.problem.terms > 4) return launch<layers_kernel<8, T>>(context, grid, job, reducer);
      if (job.problem.terms > 2) return launch<layers_kernel<4, T>>(context, grid, job, reducer);
      launch<layers_kernel<2, T>>(context, grid, job, reducer);
    }
  });
}

}  // namespace torchops::cuda
