// The reducers of Amax, Amin, Any, All, ArgMax and ArgMin.
#pragma once

#include "core/problem/reduce_extreme.h"
#include "cuda/common/reducer.cuh"

namespace torchops::cuda {

#if __CUDA_ARCH__ >= 800
inline constexpr bool kHasNanMaximum = true;
#else
inline constexpr bool kHasNanMaximum = false;
#endif

// The keys of the 8- or 16-bit elements in a word. The caller must correct the key of a NaN.
template <typename Bits>
__device__ uint32_t keys_of_numbers(const Ordering<Bits>& ordering, uint32_t word, Bits mask) {
  const uint32_t flipped = (word & (mask * kEach<Bits>)) ^ (ordering.flip * kEach<Bits>);
  if (sizeof(Bits) == 1) return flipped;
  return flipped ^ (((word >> 15) & kEach<Bits>)*ordering.flip_negative);
}

// The largest key in a pack. Narrow keys are taken two to an instruction, since one by one their
// arithmetic would be slower than memory.
template <typename Bits>
__device__ Bits largest_key(const Ordering<Bits>& ordering, Pack pack, Bits mask) {
  if constexpr (sizeof(Bits) >= 4) {
    const auto elements = bit_cast<typename ReducerBase<Bits>::PackElements>(pack);
    Bits largest = 0;
    if (!ordering.is_float()) {
      for (const Bits element : elements.at) {
        largest = greater<Bits>(largest, (element & mask) ^ ordering.flip);
      }
      return largest;
    }
    if constexpr (sizeof(Bits) == 4 && kHasNanMaximum) {  // max.NaN orders as the keys do.
      const Bits negation = ordering.flip == Ordering<Bits>::kSign ? 0 : Ordering<Bits>::kSign;
      float best = bit_cast<float>(pack.x ^ negation);
      for (const Bits element : {pack.y, pack.z, pack.w}) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(bit_cast<float>(element ^ negation)));
      }
      return ordering.key(to_bits(best) ^ negation);
    } else {
      for (const Bits element : elements.at) largest = greater(largest, ordering.key(element));
      return largest;
    }
  } else {
    uint32_t keys = 0;
    uint32_t magnitudes = 0;
    for (const uint32_t word : {pack.x, pack.y, pack.z, pack.w}) {
      const uint32_t word_keys = keys_of_numbers(ordering, word, mask);
      keys = __vmaxu2(keys, word_keys);
      if constexpr (sizeof(Bits) == 1) {  // A high byte decides its half, whatever lies below it.
        keys = __vmaxu2(keys, word_keys << 8);
      } else {
        magnitudes = __vmaxu2(magnitudes, word & (Ordering<Bits>::kMagnitude * kEach<Bits>));
      }
    }
    const auto larger_half = [](uint32_t halves) { return greater(halves >> 16, halves & 0xffff); };
    if (larger_half(magnitudes) > ordering.infinity) return Ordering<Bits>::kAll;
    return static_cast<Bits>(larger_half(keys) >> (16 - 8 * sizeof(Bits)));
  }
}

// Keys narrower than a register are kept in a whole one.
template <typename Bits>
using KeyOf = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

template <typename Bits>
struct Extreme : ReducerBase<Bits> {
  using State = KeyOf<Bits>;

  ExtremeKeys<Bits> keys;

  Extreme(Reduction reduction, DType type) : keys(ExtremeKeys<Bits>::of(reduction, type)) {}

  __device__ void add(State& state, Bits element, int) const { merge(state, keys.key(element)); }

  __device__ void add_pack(State& state, Pack pack, int) const {
    merge(state, largest_key(keys.ordering, pack, keys.mask));
  }

  __device__ void merge(State& state, State other) const { state = greater(state, other); }

  __device__ Outcome finish(const ReduceJob&, State state, int64_t) const {
    return {keys.result(static_cast<Bits>(state))};
  }
};

// Extreme for the neighbouring columns in a word, whose narrow keys are compared at once.
template <typename Bits>
struct WordExtreme : ReducerBase<uint32_t> {
  using State = uint32_t;
  static constexpr int kElements = kWordBytes / sizeof(Bits);

  ExtremeKeys<Bits> keys;

  explicit WordExtreme(const ReduceJob& job)
      : keys(ExtremeKeys<Bits>::of(job.problem.reduction, job.cast.from)) {}

  __device__ void add(State& state, uint32_t word, int) const {
    uint32_t word_keys = keys_of_numbers(keys.ordering, word, keys.mask);
    if constexpr (sizeof(Bits) == 2) {  // A NaN's magnitude carries into the sign's place.
      constexpr uint32_t kMagnitude = Ordering<Bits>::kMagnitude;
      const uint32_t carried =
          (word & (kMagnitude * kEach<Bits>)) + (kMagnitude - keys.ordering.infinity) * kEach<Bits>;
      word_keys |= ((carried >> 15) & kEach<Bits>)*Ordering<Bits>::kAll;
    }
    merge(state, word_keys);
  }

  __device__ void merge(State& state, State other) const {
    state = sizeof(Bits) == 1 ? __vmaxu4(state, other) : __vmaxu2(state, other);
  }

  __device__ Outcome finish(const ReduceJob& job, State state, int64_t) const {
    uint32_t results = 0;
    for (int i = 0; i < kElements; ++i) {
      const uint32_t result = keys.result(static_cast<Bits>(state >> (8 * sizeof(Bits) * i)));
      results |= result << (8 * job.out_bytes / kElements * i);
    }
    return {results};
  }
};

// If the largest key is 0 then every term has it, and the identity's position is the right one.
template <typename Bits>
struct ArgExtreme : ReducerBase<Bits> {
  static constexpr bool kHasPosition = true;

  struct State {
    KeyOf<Bits> key;
    int64_t position;
  };

  ExtremeKeys<Bits> keys;

  explicit ArgExtreme(const ReduceJob& job)
      : keys(ExtremeKeys<Bits>::of(job.problem.reduction, job.problem.in_type)) {}

  __device__ void add(State& state, Bits element, unsigned position) const {
    const Bits key = keys.key_with_position(element);
    if (key > state.key) state = {key, position};
  }

  // Keeps the position of the pack. Packs are disjoint, so that orders them as well.
  __device__ void add_pack(State& state, Pack pack, unsigned position) const {
    if (sizeof(Bits) == 1 && keys.is_bool) pack = as_truths(pack);
    const Bits key = keys.with_equal_zeros(largest_key(keys.ordering, pack, Ordering<Bits>::kAll));
    if (key > state.key) state = {key, position};
  }

  __device__ void merge(State& state, const State& other) const {
    if (other.key > state.key || (other.key == state.key && other.position < state.position)) {
      state = other;
    }
  }

  __device__ void settle(State& state, const Bits* run) const {
    if (state.key == 0) return;
    while (keys.key_with_position(__ldg(run + state.position)) != state.key) ++state.position;
  }

  __device__ Outcome finish(const ReduceJob& job, State state, int64_t offset) const {
    const auto key = static_cast<Bits>(state.key);
    if (!keys.is_ambiguous(key)) return {keys.ordering.value(key), state.position};
    offset += state.position * job.problem.reduced[0].stride;
    return {static_cast<const Bits*>(job.problem.in)[offset], state.position};
  }
};

}  // namespace torchops::cuda
