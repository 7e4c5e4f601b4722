// The reducers: what differs between reductions, so that they can share every strategy.
//
//   Element              what a load yields
//   State                a partial result; State{} is the identity
//   add(state, element, position), add_pack(state, pack, position)
//                        positions count from the block's first term, and ascend within a thread;
//                        a pack is 16 bytes of a run
//   merge(state, other)  in any order
//   settle(state, run)   after add_pack, before the state leaves the block
//   finish(job, state, offset of the output's first term) -> Outcome
//
// Integers go by width, and whatever is uniform and cheap is a run-time flag: there are few types.
#pragma once

#include "core/reciprocal_mean.h"
#include "core/reduce_extreme.h"
#include "cuda/reduce_exact.cuh"

namespace torchops::cuda {

using Pack = uint4;

// Repeats a narrow value across a word.
template <typename Bits>
inline constexpr uint32_t kEach = sizeof(Bits) == 1 ? 0x01010101U : 0x00010001U;

struct Outcome {
  uint64_t bits;
  int64_t position = 0;
  bool proved = true;
};

// The Element of a reducer that casts: any real type, zero-extended.
struct RawElement {
  uint64_t bits;
};

template <typename ElementType>
struct ReducerBase {
  using Element = ElementType;
  static constexpr bool kCasts = std::is_same_v<Element, RawElement>;
  static constexpr bool kHasPosition = false;
  static constexpr int kRedoBytes = 0;  // of shared memory; 0 if every outcome is proved
  static constexpr int kPackElements = kPackBytes / sizeof(Element);

  struct PackElements {
    Element at[kPackElements];
  };

  template <typename State>
  __device__ void settle(State&, const Element*) const {}
};

template <typename T>
__device__ __noinline__ uint64_t divided_mean_bits(BoundedSum<T> sum, int64_t count) {
  T result;
  return sum.try_round_mean(count, result) ? to_bits(result) : kUnprovedBits;
}

// Wide is double for a float64 result, else float. A 16-bit Source may also give float32.
template <typename Source, typename Wide>
struct FloatSum : ReducerBase<Source> {
  using Base = ReducerBase<Source>;
  using State = BoundedSum<Wide>;
  static constexpr int kRedoBytes = sizeof(RedoMemory<Wide>);

  TermCast cast;

  explicit FloatSum(const ReduceJob& job) : cast(job.cast) {}

  __device__ void add(State& state, Source element, int) const {
    if constexpr (Base::kCasts) {
      state.add_double(cast_to_real(cast, element.bits));
    } else if constexpr (std::is_same_v<Source, double>) {
      state.add_double(cast.skip_nan && element != element ? 0.0 : element);
    } else {
      const float term = to_float(element);
      state.add_double(cast.skip_nan && term != term ? 0.0F : term);
    }
  }

  // One test for several elements, in place of the one in add().
  template <int kCount>
  __device__ void zero_skipped(Source (&elements)[kCount]) const {
    if (!cast.skip_nan) return;
    asm volatile("");  // keeps the branch
    for (Source& element : elements) element = is_nan(element) ? Source{} : element;
  }

  __device__ void add_pack(State& state, Pack pack, int) const {
    auto elements = bit_cast<typename Base::PackElements>(pack);
    zero_skipped(elements.at);
    for (const Source element : elements.at) state.add_double(to_double(element));
  }

  __device__ void merge(State& state, const State& other) const { state.merge(other); }

  __device__ Outcome finish(const ReduceJob& job, State state, int64_t) const {
    const int64_t count = job.divisor();
    if (count > 1 && (std::is_same_v<Wide, double> || count >= kReciprocalMaxCount)) {
      const uint64_t bits =
          visit_output([&]<typename T>(T) { return divided_mean_bits(as<T>(state), count); });
      return {bits, 0, bits != kUnprovedBits};
    }
    if constexpr (std::is_same_v<Wide, float>) {
      if (count > 1) state = mean_interval(state, static_cast<double>(count), job.count_reciprocal);
    }
    return visit_output([&]<typename T>(T result) {
      const bool proved = as<T>(state).try_round(result);
      return Outcome{proved ? to_bits(result) : kUnprovedBits, 0, proved};
    });
  }

  // Calls visitor(T{}) with the output's type.
  template <typename Visitor>
  __device__ auto visit_output(Visitor visitor) const {
    constexpr bool kAnyNarrow = Base::kCasts && std::is_same_v<Wide, float>;
    if constexpr (kAnyNarrow || std::is_same_v<Source, Half>) {
      if (cast.to == DType::Float16) return visitor(Half{});
    }
    if constexpr (kAnyNarrow || std::is_same_v<Source, BFloat16>) {
      if (cast.to == DType::BFloat16) return visitor(BFloat16{});
    }
    return visitor(Wide{});
  }

 private:
  template <typename T>
  __device__ static BoundedSum<T> as(State state) {
    return bit_cast<BoundedSum<T>>(state);
  }
};

// Wraps, and the store keeps the low bits. Flipping the sign bit adds the same bias to every
// signed term, so all are summed as unsigned and the bias is taken off at the end.
template <typename Bits>
struct IntegerSum : ReducerBase<Bits> {
  using Base = ReducerBase<Bits>;
  using State = uint64_t;

  TermCast cast;
  uint32_t bias;

  explicit IntegerSum(const ReduceJob& job)
      : cast(job.cast),
        bias(sizeof(Bits) < 8 && is_signed_integer(cast.from) ? 1U << (8 * cast.bytes - 1) : 0) {}

  __device__ void add(State& state, Bits element, int) const {
    if constexpr (Base::kCasts) {
      state += cast.to_integer(element.bits);
    } else {
      state += element ^ bias;
    }
  }

  __device__ void add_pack(State& state, Pack pack, int) const {
    if constexpr (sizeof(Bits) < 4) {
      const uint32_t biases = bias * kEach<Bits>;
      uint32_t total = 0;
      for (const uint32_t word : {pack.x, pack.y, pack.z, pack.w}) {
        total = sizeof(Bits) == 1 ? __dp4a(word ^ biases, 0x01010101U, total)
                                  : __dp2a_lo(word ^ biases, 0x0101U, total);
      }
      state += total;
    } else {
      const auto elements = bit_cast<typename Base::PackElements>(pack);
      for (const Bits element : elements.at) add(state, element, 0);
    }
  }

  __device__ void merge(State& state, State other) const { state += other; }

  __device__ Outcome finish(const ReduceJob& job, State state, int64_t) const {
    return {state - bias * static_cast<uint64_t>(job.problem.terms)};
  }
};

#if __CUDA_ARCH__ >= 800
inline constexpr bool kHasNanMaximum = true;
#else
inline constexpr bool kHasNanMaximum = false;
#endif

// The keys of the narrow elements in a word, but for those of NaN.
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
    if constexpr (sizeof(Bits) == 4 && kHasNanMaximum) {  // It has the order of the keys.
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

  explicit Extreme(const ReduceJob& job)
      : keys(ExtremeKeys<Bits>::of(job.problem.reduction, job.problem.in_type)) {}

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

// Calls visitor(reducer) for an extreme, or for a sum of integers that gives an integer.
template <typename Visitor>
void visit_bits_reducer(const ReduceJob& job, Visitor visitor) {
  visit_bits(job.problem.in_type, [&]<typename Bits>(Bits) {
    if (is_sum(job.problem.reduction)) return visitor(IntegerSum<Bits>(job));
    if (has_position(job.problem.reduction)) return visitor(ArgExtreme<Bits>(job));
    visitor(Extreme<Bits>(job));
  });
}

// The same for any problem that does not need a cast.
template <typename Visitor>
void visit_plain_reducer(const ReduceJob& job, Visitor visitor) {
  const ReduceProblem& problem = job.problem;
  if (is_sum(problem.reduction) && is_floating(problem.in_type)) {
    return visit_float(problem.in_type, [&]<typename T>(T) {
      if constexpr (sizeof(T) >= 4) {
        if (problem.out_type == DType::Float64) return visitor(FloatSum<T, double>(job));
      }
      if constexpr (sizeof(T) <= 4) visitor(FloatSum<T, float>(job));
    });
  }
  visit_bits_reducer(job, visitor);
}

template <typename Visitor>
void visit_casting_reducer(const ReduceJob& job, Visitor visitor) {
  if (job.problem.out_type == DType::Float64) return visitor(FloatSum<RawElement, double>(job));
  if (is_floating(job.problem.out_type)) return visitor(FloatSum<RawElement, float>(job));
  visitor(IntegerSum<RawElement>(job));
}

template <typename Visitor>
void visit_word_reducer(const ReduceJob& job, Visitor visitor) {
  if (job.cast.bytes == 1) return visitor(WordExtreme<uint8_t>(job));
  visitor(WordExtreme<uint16_t>(job));
}

}  // namespace torchops::cuda
