// Sum, Nansum and Mean on the CPU.
#include "cpu/common/sum_lanes.h"
#include "cpu/common/upward.h"
#include "cpu/reduce/lanes.h"
#include "cpu/reduce/redo.h"
#include "cuda/reduce/plan.h"

namespace torchops::cpu {
namespace {

template <typename T>
bool round_lanes(Lanes<SumLane<T>> lanes, int64_t count, int64_t divisor, BitsOf<T>* results) {
  const auto interval_of = [&](int64_t i) { return lanes.load(i).bounded(); };
  return round_intervals<T>(interval_of, count, divisor, results);
}

// T is the result's type.
template <typename T, typename Lane>
void finish_sums(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) {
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

// Term is float or BFloat16. Other terms are widened to float on the way here.
template <typename Term>
struct FloatSum {
  using Element = Term;
  using Lane = UpwardLane;
  using Arithmetic = RoundingUpward;

  TORCHOPS_INLINE void add(Lane& lane, Term element, int64_t) const {
    lane.add_real(to_double(element));
  }

  TORCHOPS_INLINE void merge(Lane& lane, const Lane& other) const { lane.merge(other); }

  // In explicit vectors, or the compiler would merge the lanes one by one through memory.
  TORCHOPS_INLINE Lane reduce_run(const Term* data, int64_t count, int64_t) const {
    using Doubles = double __attribute__((vector_size(32)));
    constexpr int kVectors = 4;
    constexpr int kWidth = sizeof(Doubles) / sizeof(double);
    Doubles high[kVectors] = {};
    Doubles negated_low[kVectors] = {};
    const Term* const end = data + count;
    const auto add_vector = [&](int i, const auto& floats) __attribute__((always_inline)) {
      const Doubles terms{floats[0], floats[1], floats[2], floats[3]};
      high[i] += terms;
      negated_low[i] -= terms;
    };
    // One load fills this many vectors, from i on.
    constexpr int kLoaded = std::is_same_v<Term, float> ? 1 : 2;
    const auto add_load = [&](int i) __attribute__((always_inline)) {
      if constexpr (std::is_same_v<Term, float>) {
        add_vector(i, data);
      } else {  // Each word has one term where a float would, and another below it.
        using Words = uint32_t __attribute__((vector_size(16)));
        using Floats = float __attribute__((vector_size(16)));
        Words words;
        memcpy(&words, data, sizeof(words));
        add_vector(i, bit_cast<Floats>(words << 16));
        add_vector(i + 1, bit_cast<Floats>(words & 0xffff0000U));
      }
      data += int64_t{kLoaded} * kWidth;
    };
    while (end - data >= int64_t{kVectors} * kWidth) {
      prefetch_ahead(data);
      for (int i = 0; i < kVectors; i += kLoaded) add_load(i);
    }
    while (end - data >= int64_t{kLoaded} * kWidth) add_load(0);
    const auto total = [](const Doubles* parts) __attribute__((always_inline)) {
      const Doubles sums = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    };
    Lane lane{total(high), total(negated_low)};
    for (; data < end; ++data) add(lane, *data, 0);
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
  bool is_bool;  // Any byte but 0 is true.

  TORCHOPS_INLINE void add(Lane& lane, Bits element, int64_t) const {
    if constexpr (sizeof(Bits) == 1) element = lesser<Bits>(element, is_bool ? 1 : UINT8_MAX);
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
    return problem.in_type != element || problem.out_type != element || tiling.cast.alters_terms();
  };
  if (problem.out_type == DType::Float64) {
    return run_reducer(tiling, DoubleSum{}, differs_from(DType::Float64));
  }
  const bool keeps_values =
      problem.out_type == DType::BFloat16 || problem.out_type == DType::Float32;
  if (problem.in_type == DType::BFloat16 && keeps_values && !tiling.cast.alters_terms()) {
    return run_reducer(tiling, FloatSum<BFloat16>{}, /*casts=*/false);
  }
  if (is_floating(problem.out_type)) {
    return run_reducer(tiling, FloatSum<float>{}, differs_from(DType::Float32));
  }
  const bool casts = needs_cast(problem);
  visit_bits(casts ? DType::UInt64 : problem.in_type, [&]<typename Bits>(Bits) {
    const Bits bias = is_signed_integer(problem.in_type) ? Bits{1} << (8 * sizeof(Bits) - 1) : 0;
    run_reducer(tiling, IntegerSum<Bits>{bias, problem.in_type == DType::Bool}, casts);
  });
}

}  // namespace torchops::cpu
