// Floating-point sums and means of groups.
#include "cuda/gather_kernel.cuh"

namespace torchops::cuda {
namespace {

template <typename T>
struct FloatSumReducer {
  using Value = T;
  using State = BoundedSum<T>;
  static constexpr bool kIsFloatSum = true;

  __device__ __forceinline__ void add(State& state, T term, int64_t) const { state.add(term); }

  __device__ __forceinline__ void merge(State& state, const State& other) const {
    state.merge(other);
  }

  __device__ __forceinline__ bool finish(const ScatterJob& job, const State& state, T self,
                                         int64_t count, int64_t, int64_t, T& result) const {
    return try_slot_result(state, self, count, job.rule, result);
  }
};

}  // namespace

void gather_float_sums(const ScatterJob& job, const Gather& gather, const Context& context) {
  visit_float(job.dtype, [&]<typename T>(T) {
    launch_gather(job, gather, FloatSumReducer<T>{}, context);
    if (!gather.redoes) return;
    launch<redo_chunks<T>>(context, {dim3(gather.long_blocks), geometry::kGatherThreads}, job,
                           gather);
  });
}

}  // namespace torchops::cuda
