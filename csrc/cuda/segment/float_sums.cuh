// The reducer of floating-point sums and means, and their launches. T is the output's type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/segment/kernel.cuh"

namespace torchops::cuda {
// With external linkage the same kernels spill more (nvcc 13.0, sm_90).
namespace {

template <typename T>
struct FloatSumReducer {
  using Value = T;
  using State = FastSum<T>;
  static constexpr bool kIsFloatSum = true, kNeedsUpdates = false;

  template <typename Term>
  __device__ __forceinline__ void add(State& state, Term term, int64_t) const {
    state.add_real(widened(term));
  }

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

template <typename T, typename Job>
void launch_float_sums(const Job& job, const Segments& segments, const Context& context) {
  launch_segments(job, segments, FloatSumReducer<T>{}, context);
  if (!segments.redoes) return;
  launch_early<redo_chunks<T, Job>>(
      context, {dim3(segments.long_blocks), geometry::kSegmentThreads}, job, segments);
}

}  // namespace
}  // namespace torchops::cuda
