// Every call that evaluates a permutation, folded to one form.
#pragma once

#include "core/numeric/float_format.h"
#include "core/numeric/permutation.h"

namespace torchops {

// out[b, i] = the value at position(i) of the permutation with stream key.stream + b.
struct PermutationProblem {
  int64_t size = 0;
  PermutationKey key{};
  // In a CUDA graph, where each replay finds the seed, and what it adds to the stream.
  const int64_t* replay_seed = nullptr;
  const int64_t* replay_offset = nullptr;
  int rounds = feistel_rounds(size);
  bool inverse = false;

  int64_t count = size;
  int64_t start = 0, step = 1;
  // Replaces start and step. Negative positions count from the end.
  const int64_t* positions = nullptr;
  int64_t batch = 1;

  DType dtype = DType::Int64;  // a real type that holds size - 1 exactly
  void* out = nullptr;

  TORCHOPS_INLINE bool is_shuffled() const { return size <= kMaxShuffledSize; }

  TORCHOPS_INLINE RandomWords words(int64_t batch_index) const {
    PermutationKey actual{key.seed, key.stream + static_cast<uint64_t>(batch_index)};
    if (replay_seed != nullptr) {
      actual.seed = static_cast<uint64_t>(*replay_seed);
      actual.stream += static_cast<uint64_t>(*replay_offset);
    }
    return {actual, static_cast<uint64_t>(size)};
  }

  // For any i, since lanes past the end compute it too.
  TORCHOPS_INLINE uint64_t slice_position(int64_t i) const {
    return static_cast<uint64_t>(start) + static_cast<uint64_t>(i) * static_cast<uint64_t>(step);
  }

  // At least `size` for a bad position.
  TORCHOPS_INLINE uint64_t listed_position(int64_t i) const {
    const int64_t position = positions[i];
    return static_cast<uint64_t>(position < 0 ? position + size : position);
  }

  // Writes values[lane] to out[first + lane × kStride] for lane × kStride < remaining.
  template <int kStride, int kLanes>
  TORCHOPS_INLINE void store(const uint64_t (&values)[kLanes], int64_t first, int remaining) const {
    switch (dtype) {
      case DType::Int64:
      case DType::UInt64:
        return store_as<uint64_t, kStride>(values, first, remaining);
      case DType::Int32:
      case DType::UInt32:
        return store_as<uint32_t, kStride>(values, first, remaining);
      case DType::Int16:
      case DType::UInt16:
        return store_as<uint16_t, kStride>(values, first, remaining);
      case DType::Float64:
        return store_as<double, kStride>(values, first, remaining);
      case DType::Float32:
        return store_as<float, kStride>(values, first, remaining);
      case DType::Float16:
        return store_as<Half, kStride>(values, first, remaining);
      case DType::BFloat16:
        return store_as<BFloat16, kStride>(values, first, remaining);
      default:
        return store_as<uint8_t, kStride>(values, first, remaining);
    }
  }

 private:
  template <typename T, int kStride, int kLanes>
  TORCHOPS_INLINE void store_as(const uint64_t (&values)[kLanes], int64_t first,
                                int remaining) const {
    T* target = static_cast<T*>(out) + first;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int offset = lane * kStride;
      if (offset >= remaining) break;
      if constexpr (kIsFloat<T>) {
        target[offset] =
            round_number_to<T>(static_cast<double>(static_cast<int64_t>(values[lane])));
      } else {
        target[offset] = static_cast<T>(values[lane]);
      }
    }
  }
};

}  // namespace torchops
