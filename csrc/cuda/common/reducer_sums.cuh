// The reducers of Sum, Nansum, AbsSum and Mean.
#pragma once

#include "core/numeric/float_interval.h"
#include "core/numeric/reciprocal_mean.h"
#include "cuda/common/reducer.cuh"
#include "cuda/reduce/redo.cuh"

namespace torchops::cuda {

template <template <typename> typename Interval, typename T>
__device__ __noinline__ uint64_t divided_mean_bits(Interval<T> sum, int64_t count) {
  T result;
  return sum.try_round_mean(count, result) ? to_bits(result) : kUnprovedBits;
}

// Wide is double for a float64 result, else float. A 16-bit Source may also give float32.
template <typename Source, typename Wide>
struct FloatSum : ReducerBase<Source> {
  using Base = ReducerBase<Source>;
  using State = FastSum<Wide>;
  template <typename T>
  using Exact = ExactSum<T>;
  static constexpr int kRedoBytes = sizeof(RedoMemory<Exact<Wide>>);

  TermCast cast;

  explicit FloatSum(const ReduceJob& job) : cast(job.cast) {}

  __device__ void add(State& state, Source element, int) const {
    if constexpr (Base::kCasts) {
      state.add_real(static_cast<Wide>(cast_to_real(cast, element.bits)));
    } else {
      state.add_real(altered(widened(element)));
    }
  }

  // One test for several elements, in place of the one in add().
  template <int kCount>
  __device__ void alter(Source (&elements)[kCount]) const {
    if (!cast.alters_terms()) return;
    asm volatile("");  // keeps the branch
    const BitsOf<Source> kept = cast.drop_sign ? Format<Source>::kMagnitude : ~BitsOf<Source>{0};
    for (Source& element : elements) {
      element = from_bits<Source>(cast.skip_nan && is_nan(element) ? 0 : to_bits(element) & kept);
    }
  }

  __device__ void add_pack(State& state, Pack pack, int) const {
    auto elements = bit_cast<typename Base::PackElements>(pack);
    alter(elements.at);
    for (const Source element : elements.at) state.add_real(widened(element));
  }

  __device__ void merge(State& state, const State& other) const { state.merge(other); }

  __device__ Outcome finish(const ReduceJob& job, State state, int64_t) const {
    return visit_output([&]<typename T>(T) { return finish_as<T>(job, state, job.divisor()); });
  }

  // The sum over `count`, as the output's type.
  template <typename T>
  __device__ Outcome finish_as(const ReduceJob& job, State state, int64_t count) const {
    constexpr bool kHasReciprocal = std::is_same_v<State, BoundedSum<float>>;
    auto sum = bit_cast<FastSum<T>>(state);
    if (count > 1 && (!kHasReciprocal || count >= kReciprocalMaxCount)) {
      const uint64_t bits = divided_mean_bits(sum, count);
      return {bits, 0, bits != kUnprovedBits};
    }
    if constexpr (kHasReciprocal) {
      if (count > 1) sum = mean_interval(sum, static_cast<double>(count), job.count_reciprocal);
    }
    T result;
    const bool proved = sum.try_round(result);
    return {proved ? to_bits(result) : kUnprovedBits, 0, proved};
  }

  // Calls visitor(T{}) with the output's type.
  template <typename Visitor>
  __device__ auto visit_output(Visitor visitor) const {
    constexpr bool kCastsTo16Bits = Base::kCasts && std::is_same_v<Wide, float>;
    if constexpr (kCastsTo16Bits || std::is_same_v<Source, Half>) {
      if (cast.to == DType::Float16) return visitor(Half{});
    }
    if constexpr (kCastsTo16Bits || std::is_same_v<Source, BFloat16>) {
      if (cast.to == DType::BFloat16) return visitor(BFloat16{});
    }
    return visitor(Wide{});
  }

 private:
  template <typename Term>
  __device__ Term altered(Term term) const {
    if (cast.skip_nan && term != term) return 0;
    return cast.drop_sign ? fabs(term) : term;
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
  uint32_t largest_byte;  // 1 for a bool, which is true for any byte but 0

  explicit IntegerSum(const ReduceJob& job)
      : cast(job.cast),
        bias(sizeof(Bits) < 8 && is_signed_integer(cast.from) ? 1U << (8 * cast.bytes - 1) : 0),
        largest_byte(cast.from == DType::Bool ? 1 : UINT8_MAX) {}

  __device__ void add(State& state, Bits element, int) const {
    if constexpr (Base::kCasts) {
      state += cast.to_integer(element.bits);
    } else if constexpr (sizeof(Bits) == 1) {
      state += lesser(element ^ bias, largest_byte);
    } else {
      state += element ^ bias;
    }
  }

  __device__ void add_pack(State& state, Pack pack, int) const {
    if constexpr (sizeof(Bits) < 4) {
      if (sizeof(Bits) == 1 && cast.from == DType::Bool) pack = as_truths(pack);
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

}  // namespace torchops::cuda
