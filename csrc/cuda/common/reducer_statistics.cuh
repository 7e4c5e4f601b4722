// The reducers of Var, Std, Norm and LogSumExp.
#pragma once

#include "core/numeric/exact_moments.h"
#include "core/numeric/exp_sum.h"
#include "core/problem/reduce_spread.h"
#include "cuda/common/reducer_extremes.cuh"
#include "cuda/reduce/redo.cuh"

namespace torchops::cuda {

template <typename T>
__device__ T exact_result(const ReduceJob& job, ExactMoments<T>& moments) {
  return moments.round(spread_rule(job.problem));
}

// A second try at a short float64 output whose terms are not finite, or whose squares leave the
// range of Moments. Few threads at once have room for ExactMoments<double>, and this needs none.
//
// Scaling by a power of two brings the largest term near 1. That is exact but for terms that then
// underflow, which are too small to matter to the bound. Scaling a bound back is exact too, or
// overflows as the result does, unless it is subnormal.
inline __device__ __noinline__ SpreadBounds rescaled_bounds(const ReduceProblem& problem,
                                                            const SpreadProof<double>& proof,
                                                            int64_t offset) {
  using F = Format<double>;
  const double* first = static_cast<const double*>(problem.in) + offset;
  const bool has_one_axis = problem.reduced.count == 1;
  const int64_t stride = problem.reduced[0].stride;
  const auto term = [&](int i) {
    return __ldg(first + (has_one_axis ? i * stride : problem.reduced.locate(i).in));
  };
  const auto terms = static_cast<int>(problem.terms);
  const bool centred = problem.reduction != Reduction::Norm;
  uint64_t largest = 0;
  for (int i = 0; i < terms; ++i) largest = greater(largest, to_bits(term(i)) & F::kMagnitude);
  if (largest >= F::kInfinity) {
    const double result = centred ? NAN : from_bits<double>(largest);
    return {result, result};
  }

  const int field = static_cast<int>(largest >> F::kFractionBits);
  const auto exponent = static_cast<uint64_t>(lesser(greater(field, 1), 2 * F::kBias - 1));
  const double unit = from_bits<double>(exponent << F::kFractionBits);
  const double scale = from_bits<double>((2 * F::kBias - exponent) << F::kFractionBits);
  Moments<double> moments{};
  if (centred) moments.set_shift(*first * scale);
  for (int i = 0; i < terms; ++i) moments.add(term(i) * scale);
  const SpreadBounds bounds = proof.bounds(moments);
  const double second = problem.reduction == Reduction::Var ? unit : 1;
  const double low = bounds.low * unit * second;
  if (!(low >= 0x1p-1021)) return {0, INFINITY};
  return {low, bounds.high * unit * second};
}

// Accumulator is Moments or ExpSum.
template <typename T, template <typename> typename Accumulator>
struct ShiftedReducer : ReducerBase<T> {
  using Wide = MathType<T>;
  using State = Accumulator<Wide>;
  static constexpr bool kShifts = true;

  __device__ void add(State& state, T element, int) const { state.add(widened(element)); }

  __device__ void add_pack(State& state, Pack pack, int) const {
    const auto elements = bit_cast<typename ReducerBase<T>::PackElements>(pack);
    for (const T element : elements.at) add(state, element, 0);
  }

  __device__ void merge(State& state, const State& other) const { state.merge(other); }
};

// Var, Std and Norm. A 16-bit T may also give float32.
template <typename T>
struct Spread : ShiftedReducer<T, Moments> {
  using Base = ShiftedReducer<T, Moments>;
  using typename Base::State;
  using typename Base::Wide;
  template <typename Result>
  using Exact = ExactMoments<Result>;
  static constexpr int kRedoBytes = sizeof(RedoMemory<Exact<Wide>>);

  SpreadProof<Wide> proof;
  bool widens;

  // No term passes through more than `longest_chain` additions.
  Spread(const ReduceProblem& problem, int64_t longest_chain)
      : proof(spread_rule(problem), longest_chain), widens(problem.in_type != problem.out_type) {}

  __device__ Wide shift_of(const ReduceJob& job, Offsets offsets) const {
    if (job.problem.reduction == Reduction::Norm) return 0;
    return widened(static_cast<const T*>(job.problem.in)[offsets.in]);
  }

  __device__ Outcome finish(const ReduceJob& job, const State& state, int64_t offset) const {
    SpreadBounds bounds = proof.bounds(state);
    if constexpr (sizeof(T) == 8) {
      const bool is_short = job.partials == nullptr && job.problem.terms <= kRedoAloneMaxTerms;
      if (is_short && bounds.high == INFINITY && bounds.low == 0) {
        bounds = rescaled_bounds(job.problem, proof, offset);
      }
    }
    return visit_output([&]<typename Result>(Result) {
      const auto bits = to_bits(round_to<Result>(bounds.high));
      const bool proved = bits == to_bits(round_to<Result>(bounds.low));
      return Outcome{proved ? bits : kUnprovedBits, 0, proved};
    });
  }

  template <typename Visitor>
  __device__ auto visit_output(Visitor visitor) const {
    if constexpr (sizeof(T) == 2) {
      if (widens) return visitor(float{});
    }
    return visitor(T{});
  }
};

template <typename T>
struct LogSumExp : ShiftedReducer<T, ExpSum> {
  using Base = ShiftedReducer<T, ExpSum>;
  using typename Base::State;
  using typename Base::Wide;
  using Maximum = Extreme<BitsOf<T>>;
  static constexpr bool kShiftsByMaximum = true;

  Maximum maximum;

  explicit LogSumExp(DType type) : maximum(Reduction::Amax, type) {}

  // Where the kernel has found the maximum itself.
  __device__ Wide shift_of(typename Maximum::State key) const {
    return widened(from_bits<T>(maximum.keys.result(static_cast<BitsOf<T>>(key))));
  }

  // Where an earlier launch has left it in the result's place.
  __device__ Wide shift_of(const ReduceJob& job, Offsets offsets) const {
    return widened(static_cast<const T*>(job.problem.out)[offsets.out]);
  }

  __device__ void add_pack(State& state, Pack pack, int) const {
    if constexpr (State::kIsDouble) {
      Base::add_pack(state, pack, 0);
    } else {
      const auto elements = bit_cast<typename ReducerBase<T>::PackElements>(pack);
      uint64_t units = 0;
      for (const T element : elements.at) units += state.units(to_float(element));
      state.add_units(units);
    }
  }

  __device__ Outcome finish(const ReduceJob&, const State& state, int64_t) const {
    return {to_bits(round_to<T>(state.result()))};
  }
};

}  // namespace torchops::cuda
