// Sum, Nansum and Mean on the CPU.
#include <cfenv>
#include <vector>

#include "core/exact_sum.h"
#include "cpu/reduce_lanes.h"
#include "cpu/sum_lanes.h"

namespace torchops::cpu {
namespace {

class RoundingUpward {
 public:
  RoundingUpward() { std::fesetround(FE_UPWARD); }
  ~RoundingUpward() { std::fesetround(FE_TONEAREST); }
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

// An unproved result is all ones: a NaN, but not the computed one.
template <typename T>
constexpr auto kUnproved = static_cast<BitsOf<T>>(~uint64_t{0});

// Returns whether all are proved.
template <bool kMean, typename T>
TORCHOPS_VECTORIZED bool round_lanes(Lanes<LaneOfSum<T>> lanes, int64_t count, int64_t divisor,
                                     BitsOf<T>* results) {
  BitsOf<T> failures = 0;
  // With the count's limit known, the loop has no branch.
  const int64_t safe_divisor = lesser(divisor, kMaxBoundedCount);
  const BitsOf<T> cannot_divide = divisor == safe_divisor ? 0 : kUnproved<T>;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const BoundedSum<T> sum = interval_of<T>(lanes.load(i));
    T result;
    const bool proved = kMean ? sum.try_round_mean(safe_divisor, result) : sum.try_round(result);
    const BitsOf<T> failure = proved ? cannot_divide : kUnproved<T>;
    results[i] = to_bits(result) | failure;
    failures |= failure;
  }
  return failures == 0;
}

// Adds `terms` of the tile's outputs `members` to their sums.
template <typename T>
void add_exactly(const Tiling& tiling, const Tile& tile, const std::vector<int64_t>& members,
                 Range terms, ExactSum<T>* sums) {
  // Short enough for the cache lines of one column to still be there for the next.
  constexpr int64_t kTerms = 256;
  const ReduceProblem& problem = tiling.problem;
  const bool casts = problem.in_type != problem.out_type || tiling.cast.skip_nan;
  const int64_t stride = problem.reduced[0].stride;
  tiling.for_each_run(terms, [&](int64_t offset, int64_t, int64_t count) {
    for (int64_t start = 0; start < count; start += kTerms) {
      const int64_t length = lesser(kTerms, count - start);
      for (size_t m = 0; m < members.size(); ++m) {
        T buffer[kTerms];
        const int64_t first = tile.offsets.in + members[m] * problem.kept[0].stride + offset;
        tiling.gather(first + start * stride, stride, length, casts, buffer);
        for (int64_t i = 0; i < length; ++i) sums[m].add(buffer[i]);
      }
    }
  });
}

template <typename T>
void redo_unproved(const Tiling& tiling, const Tile& tile, int64_t divisor, BitsOf<T>* results) {
  std::vector<int64_t> members;
  for (int64_t i = 0; i < tile.width; ++i) {
    if (results[i] == kUnproved<T>) members.push_back(i);
  }
  const auto splits = static_cast<int>(tiling.plan.splits);
  std::vector<std::vector<ExactSum<T>>> sums(splits);
  run_workers(splits, [&](int split) {
    sums[split].resize(members.size());
    add_exactly(tiling, tile, members, share_of(tiling.problem.terms, splits, split),
                sums[split].data());
  });
  for (size_t m = 0; m < members.size(); ++m) {
    for (int split = 1; split < splits; ++split) sums[0][m].merge(sums[split][m]);
    results[members[m]] = to_bits(sums[0][m].round(divisor));
  }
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
  const bool proved = divisor > 1 ? round_lanes<true, T>(lanes, tile.width, divisor, results)
                                  : round_lanes<false, T>(lanes, tile.width, 1, results);
  if (!proved) redo_unproved<T>(tiling, tile, divisor, results);
  for (int64_t i = 0; stride != 1 && i < tile.width; ++i) out[i * stride] = buffer[i];
}

template <typename T>
struct FloatSum {
  using Element = T;
  using Lane = LaneOfSum<T>;
  using Arithmetic = std::conditional_t<std::is_same_v<T, double>, UsualArithmetic, RoundingUpward>;

  BitsOf<T> largest_kept;  // a larger magnitude counts as zero

  TORCHOPS_INLINE void add(Lane& lane, T element, int64_t) const {
    const BitsOf<T> bits = to_bits(element);
    using Signed = std::make_signed_t<BitsOf<T>>;  // AVX2 compares only signed integers
    const bool skipped =
        static_cast<Signed>(bits & Format<T>::kMagnitude) > static_cast<Signed>(largest_kept);
    lane.add_double(to_double(from_bits<T>(skipped ? BitsOf<T>{0} : bits)));
  }

  TORCHOPS_INLINE void merge(Lane& lane, const Lane& other) const { lane.merge(other); }

  TORCHOPS_INLINE Lane reduce_run(const T* data, int64_t count, int64_t) const {
    constexpr int kLanes = 16;
    double words[Lanes<Lane>::kWords * kLanes] = {};
    const Lanes<Lane> lanes{words, kLanes};
    int64_t done = 0;
    for (; done + kLanes <= count; done += kLanes) {
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) {
        Lane lane = lanes.load(i);
        add(lane, data[done + i], 0);
        lanes.store(i, lane);
      }
    }
#pragma GCC unroll 4
    for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 1
      for (int i = 0; i < half; ++i) {
        Lane lane = lanes.load(i);
        lane.merge(lanes.load(i + half));
        lanes.store(i, lane);
      }
    }
    Lane total = lanes.load(0);
    for (; done < count; ++done) add(total, data[done], 0);
    return total;
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    if constexpr (sizeof(T) == 2) {
      if (tiling.problem.out_type == DType::Float32) return finish_sums<float>(tiling, tile, lanes);
    }
    finish_sums<T>(tiling, tile, lanes);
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
  if (is_floating(problem.out_type)) {
    const bool casts = needs_cast(problem) ||
                       (problem.out_type == DType::Float64 && problem.in_type != DType::Float64);
    return visit_float(casts ? problem.out_type : problem.in_type, [&]<typename T>(T) {
      const bool skips = tiling.cast.skip_nan;
      run_reducer(tiling, FloatSum<T>{skips ? Format<T>::kInfinity : Format<T>::kMagnitude}, casts);
    });
  }
  const bool casts = needs_cast(problem);
  visit_bits(casts ? DType::UInt64 : problem.in_type, [&]<typename Bits>(Bits) {
    const Bits bias = is_signed_integer(problem.in_type) ? Bits{1} << (8 * sizeof(Bits) - 1) : 0;
    run_reducer(tiling, IntegerSum<Bits>{bias}, casts);
  });
}

}  // namespace torchops::cpu
