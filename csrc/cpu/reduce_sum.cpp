// Sum, Nansum and Mean on the CPU.
#include <cfenv>

#include "core/reciprocal_mean.h"
#include "core/reduce_plan.h"
#include "cpu/reduce_exact.h"
#include "cpu/reduce_lanes.h"
#include "cpu/sum_lanes.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace torchops::cpu {
namespace {

class RoundingUpward {
 public:
#ifdef __x86_64__  // Only the register that parallel_for restores.
  RoundingUpward() { _MM_SET_ROUNDING_MODE(_MM_ROUND_UP); }
  ~RoundingUpward() { _MM_SET_ROUNDING_MODE(_MM_ROUND_NEAREST); }
#else
  RoundingUpward() { std::fesetround(FE_UPWARD); }
  ~RoundingUpward() { std::fesetround(FE_TONEAREST); }
#endif
  RoundingUpward(const RoundingUpward&) = delete;
  RoundingUpward& operator=(const RoundingUpward&) = delete;
};

// BoundedSum for float32 and narrower, under RoundingUpward: rounding the negated sum up rounds
// the sum down. A block of terms repays the change of mode with two additions a term, where
// SumLane takes seven.
struct UpwardLane {
  using Word = double;
  double high, negated_low;

  TORCHOPS_INLINE void add_double(double term) {
    high += term;
    negated_low -= term;
  }

  TORCHOPS_INLINE void merge(const UpwardLane& other) {
    high += other.high;
    negated_low += other.negated_low;
  }
};

template <typename T>
using LaneOfSum = std::conditional_t<std::is_same_v<T, double>, SumLane<double>, UpwardLane>;

template <typename T>
TORCHOPS_INLINE BoundedSum<T> interval_of(const LaneOfSum<T>& lane) {
  if constexpr (std::is_same_v<T, double>) {
    return lane.bounded();
  } else {
    return {-lane.negated_low, lane.high};
  }
}

// For sums, and for the means that need no division. Returns whether all are proved.
template <bool kMean, typename T>
TORCHOPS_VECTORIZED bool round_narrow_lanes(Lanes<UpwardLane> lanes, int64_t count, double divisor,
                                            BitsOf<T>* results) {
  const double reciprocal = 1 / divisor;
  BitsOf<T> failures = 0;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    BoundedSum<T> sum = interval_of<T>(lanes.load(i));
    if constexpr (kMean) sum = mean_interval(sum, divisor, reciprocal);
    // BoundedSum::try_round without a branch. Equal ends may still be zeros of either sign.
    const BitsOf<T> high = to_bits(round_number_to<T>(sum.high));
    const BitsOf<T> low = to_bits(round_number_to<T>(sum.low < sum.high ? sum.low : sum.high));
    const BitsOf<T> failure = low == high ? 0 : kUnproved<T>;
    results[i] = (sum.high == sum.high ? high : Format<T>::kNan) | failure;
    failures |= failure;
  }
  return failures == 0;
}

// Returns whether all are proved.
template <typename T>
bool round_lanes(Lanes<LaneOfSum<T>> lanes, int64_t count, int64_t divisor, BitsOf<T>* results) {
  if constexpr (!std::is_same_v<T, double>) {
    if (divisor == 1) return round_narrow_lanes<false, T>(lanes, count, 1, results);
    if (divisor < kReciprocalMaxCount) {
      return round_narrow_lanes<true, T>(lanes, count, static_cast<double>(divisor), results);
    }
  }
  bool all_proved = true;
  for (int64_t i = 0; i < count; ++i) {
    const BoundedSum<T> sum = interval_of<T>(lanes.load(i));
    T result;
    const bool proved = divisor > 1 ? sum.try_round_mean(divisor, result) : sum.try_round(result);
    results[i] = proved ? to_bits(result) : kUnproved<T>;
    all_proved &= proved;
  }
  return all_proved;
}

// T is the result's type.
template <typename T>
void finish_sums(const Tiling& tiling, const Tile& tile, Lanes<LaneOfSum<T>> lanes) {
  const ReduceProblem& problem = tiling.problem;
  const int64_t divisor = problem.reduction == Reduction::Mean ? problem.terms : 1;
  const int64_t stride = problem.kept[0].out_stride;
  BitsOf<T>* out = static_cast<BitsOf<T>*>(problem.out) + tile.offsets.out;
  BitsOf<T> buffer[kMaxTileWidth];
  BitsOf<T>* results = stride == 1 ? out : buffer;
  if (!round_lanes<T>(lanes, tile.width, divisor, results)) {
    redo_unproved<T>(tiling, tile, divisor, results);
  }
  for (int64_t i = 0; stride != 1 && i < tile.width; ++i) out[i * stride] = buffer[i];
}

// Narrower terms are widened to float on the way here.
struct FloatSum {
  using Element = float;
  using Lane = UpwardLane;
  using Arithmetic = RoundingUpward;

  TORCHOPS_INLINE void add(Lane& lane, float element, int64_t) const { lane.add_double(element); }

  TORCHOPS_INLINE void merge(Lane& lane, const Lane& other) const { lane.merge(other); }

  // In explicit vectors, or the compiler would merge the lanes one by one through memory.
  TORCHOPS_INLINE Lane reduce_run(const float* data, int64_t count, int64_t) const {
    using Doubles = double __attribute__((vector_size(32)));
    constexpr int kVectors = 4;
    constexpr int kWidth = sizeof(Doubles) / sizeof(double);
    Doubles high[kVectors] = {};
    Doubles negated_low[kVectors] = {};
    const float* const end = data + count;
    const auto add_vector = [&](int i) __attribute__((always_inline)) {
      const Doubles terms{data[0], data[1], data[2], data[3]};
      high[i] += terms;
      negated_low[i] -= terms;
      data += kWidth;
    };
    while (end - data >= int64_t{kVectors} * kWidth) {
      prefetch_ahead(data);
      for (int i = 0; i < kVectors; ++i) add_vector(i);
    }
    while (end - data >= kWidth) add_vector(0);
    const auto total = [](const Doubles* parts) __attribute__((always_inline)) {
      const Doubles sums = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    };
    Lane lane{total(high), total(negated_low)};
    for (; data < end; ++data) lane.add_double(*data);
    return lane;
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    const DType type = tiling.problem.out_type;
    if (type == DType::Float16) return finish_sums<Half>(tiling, tile, lanes);
    if (type == DType::BFloat16) return finish_sums<BFloat16>(tiling, tile, lanes);
    finish_sums<float>(tiling, tile, lanes);
  }
};

struct DoubleSum {
  using Element = double;
  using Lane = SumLane<double>;
  using Arithmetic = UsualArithmetic;

  TORCHOPS_INLINE void add(Lane& lane, double element, int64_t) const { lane.add(element); }

  TORCHOPS_INLINE void merge(Lane& lane, const Lane& other) const { lane.merge(other); }

  TORCHOPS_INLINE Lane reduce_run(const double* data, int64_t count, int64_t) const {
    constexpr int kLanes = 4;
    double words[Lanes<Lane>::kWords * kLanes];
    const Lanes<Lane> lanes{words, kLanes};
    lanes.fill(kLanes, {});
    int64_t done = 0;
    for (; done + kLanes <= count; done += kLanes) {
      prefetch_ahead(data + done);
#pragma GCC unroll 1  // so that it becomes one vector
      for (int i = 0; i < kLanes; ++i) {
        Lane lane = lanes.load(i);
        lane.add(data[done + i]);
        lanes.store(i, lane);
      }
    }
    Lane total = lanes.load(0);
    for (int i = 1; i < kLanes; ++i) total.merge(lanes.load(i));
    for (; done < count; ++done) total.add(data[done]);
    return total;
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    finish_sums<double>(tiling, tile, lanes);
  }
};

// Wraps, and the store keeps the low bits. Flipping the sign bit adds the same bias to every
// signed term, so all are summed as unsigned and the bias is taken off at the end.
template <typename Bits>
struct IntegerSum {
  using Element = Bits;
  using Arithmetic = UsualArithmetic;
  struct Lane {
    using Word = uint64_t;
    uint64_t sum;
  };

  Bits bias;

  TORCHOPS_INLINE void add(Lane& lane, Bits element, int64_t) const {
    lane.sum += static_cast<Bits>(element ^ bias);
  }

  TORCHOPS_INLINE void merge(Lane& lane, Lane other) const { lane.sum += other.sum; }

  TORCHOPS_INLINE Lane reduce_run(const Bits* data, int64_t count, int64_t) const {
    Lane total{};
    for (int64_t i = 0; i < count; ++i) add(total, data[i], 0);
    return total;
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    const ReduceProblem& problem = tiling.problem;
    const int bytes = size_of(problem.out_type);
    const uint64_t biases = bias * static_cast<uint64_t>(problem.terms);
    for (int64_t i = 0; i < tile.width; ++i) {
      store_bits(problem.out, tile.offsets.out + i * problem.kept[0].out_stride, bytes,
                 lanes.load(i).sum - biases);
    }
  }
};

}  // namespace

void reduce_sum(const Tiling& tiling) {
  const ReduceProblem& problem = tiling.problem;
  const auto differs_from = [&](DType element) {
    return problem.in_type != element || problem.out_type != element || tiling.cast.skip_nan;
  };
  if (problem.out_type == DType::Float64) {
    return run_reducer(tiling, DoubleSum{}, differs_from(DType::Float64));
  }
  if (is_floating(problem.out_type)) {
    return run_reducer(tiling, FloatSum{}, differs_from(DType::Float32));
  }
  const bool casts = needs_cast(problem);
  visit_bits(casts ? DType::UInt64 : problem.in_type, [&]<typename Bits>(Bits) {
    const Bits bias = is_signed_integer(problem.in_type) ? Bits{1} << (8 * sizeof(Bits) - 1) : 0;
    run_reducer(tiling, IntegerSum<Bits>{bias}, casts);
  });
}

}  // namespace torchops::cpu
