// A thread's vector of channels, and an interval for each.
#pragma once

#include "core/problem/sample_steps.h"
#include "cuda/common/shuffle.cuh"
#include "cuda/sample/plan.h"

namespace torchops::cuda {

inline constexpr int kSampleThreads = 256;
// The blocks that must fit on a multiprocessor. Otherwise the rare redo sets the register count.
template <typename T>
inline constexpr int kSampleBlocks = sizeof(T) == 8 ? 2 : 4;

template <typename T>
struct alignas(lesser<size_t>(sizeof(T) * kSampleVector, 16)) Channels {
  T at[kSampleVector];
};

// Zero from `count` on.
template <typename T>
__device__ __forceinline__ Channels<T> load_channels(const Planes& planes, const T* first,
                                                     int count) {
  if (planes.has_vectors) return *reinterpret_cast<const Channels<T>*>(first);
  Channels<T> loaded{};
#pragma unroll
  for (int i = 0; i < kSampleVector; ++i) {
    if (i < count) loaded.at[i] = first[i * planes.channel_stride];
  }
  return loaded;
}

// The channels that one thread takes. Past the last channel, `count` is not positive.
struct ChannelRange {
  int first, count;

  __device__ ChannelRange(ChannelStrips strips, int strip, int64_t channels)
      : first(((strip << strips.lane_bits) + (threadIdx.x & ((1 << strips.lane_bits) - 1))) *
              kSampleVector),
        count(lesser(static_cast<int>(channels) - first, kSampleVector)) {}
};

// Start from ChannelSums<T>{}.
template <typename T>
struct ChannelSums {
  FastSum<T> at[kSampleVector];

  __device__ __forceinline__ void add(MathType<T> weight, const Channels<T>& gradient) {
#pragma unroll
    for (int i = 0; i < kSampleVector; ++i) at[i].add_real(weight * widened(gradient.at[i]));
  }

  // Writes the first `count` sums, `stride` apart. Returns a bit for each that is not proved.
  __device__ __forceinline__ unsigned write(T* out, int64_t stride, int count) const {
    unsigned unproved = 0;
#pragma unroll
    for (int i = 0; i < kSampleVector; ++i) {
      if (i >= count) break;
      T result;
      if (!at[i].try_round(result)) unproved |= 1U << i;
      out[i * stride] = result;
    }
    return unproved;
  }
};

}  // namespace torchops::cuda
