// Floating-point sums and means of groups.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/segment/kernel.cuh"

namespace torchops::cuda {
namespace {

template <typename T>
struct FloatSumReducer {
  using Value = T;
  using State = BoundedSum<T>;
  static constexpr bool kIsFloatSum = true, kNeedsUpdates = false;

  __device__ __forceinline__ void add(State& state, T term, int64_t) const { state.add(term); }

  // One addition rounds once. For a 16-bit type it is made in float32, and rounding that again is
  // harmless, since 24 >= 2p + 2 bits (Figueroa).
  __device__ __forceinline__ static T add_one(T self, T term) {
    if constexpr (std::is_floating_point_v<T>) {
      const T sum = self + term;
      return term == 0 ? self : sum != sum ? computed_nan<T>() : sum;
    } else {
      const float sum = to_float(self) + to_float(term);
      const T rounded = std::is_same_v<T, Half> ? bit_cast<T>(__float2half_rn(sum))
                                                : bit_cast<T>(__float2bfloat16_rn(sum));
      return to_float(term) == 0 ? self : sum != sum ? computed_nan<T>() : rounded;
    }
  }

  __device__ __forceinline__ void merge(State& state, const State& other) const {
    state.merge(other);
  }

  __device__ __forceinline__ bool finish(const ScatterJob& job, const State& state, T self,
                                         int64_t count, int64_t, int64_t, T& result) const {
    return try_slot_result(state, self, count, job.rule, result);
  }
};

}  // namespace

void sum_float_segments(const ScatterJob& job, const Segments& segments, const Context& context) {
  visit_float(job.dtype, [&]<typename T>(T) {
    launch_segments(job, segments, FloatSumReducer<T>{}, context);
    if (!segments.redoes) return;
    launch_early<redo_chunks<T>>(context, {dim3(segments.long_blocks), geometry::kSegmentThreads},
                                 job, segments);
  });
}

}  // namespace torchops::cuda
