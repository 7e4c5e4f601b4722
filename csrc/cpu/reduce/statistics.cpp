// Var, Std, Norm and LogSumExp on the CPU.
#include <vector>

#include "core/numeric/exact_moments.h"
#include "core/numeric/exp_sum.h"
#include "core/problem/reduce_spread.h"
#include "cpu/reduce/lanes.h"

namespace torchops::cpu {
namespace {

template <typename Wide>
Wide element_at(const void* array, int64_t offset, DType type) {
  return visit_float(type, [&]<typename T>(T) {
    return static_cast<Wide>(to_double(static_cast<const T*>(array)[offset]));
  });
}

// Adds a run to kLanes copies of a lane side by side, so that the loop vectorizes.
template <int kLanes, typename Lane, typename Wide>
TORCHOPS_INLINE void add_side_by_side(Lane& total, const Wide* data, int64_t count) {
  int64_t done = 0;
  if (count >= kLanes) {
    alignas(64) typename Lane::Word words[Lanes<Lane>::kWords * kLanes];
    const Lanes<Lane> lanes{words, kLanes};
    lanes.fill(kLanes, total.emptied());
    for (; done + kLanes <= count; done += kLanes) {
      prefetch_ahead(data + done);
#pragma GCC unroll 1  // so that it becomes vectors
      for (int i = 0; i < kLanes; ++i) {
        Lane lane = lanes.load(i);
        lane.add(data[done + i]);
        lanes.store(i, lane);
      }
    }
    for (int i = 0; i < kLanes; ++i) total.merge(lanes.load(i));
  }
  for (; done < count; ++done) total.add(data[done]);
}

// T is the result's type.
template <typename T>
uint64_t redo_spread(const Tiling& tiling, int64_t offset) {
  const ReduceProblem& problem = tiling.problem;
  const auto splits = static_cast<int>(tiling.plan.splits);
  const auto add_split = [&](ExactMoments<T>& moments, int split) {
    const Range terms = share_of(problem.terms, splits, split);
    tiling.for_each_run(terms, [&](int64_t run, int64_t, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = offset + run + i * problem.reduced[0].stride;
        moments.add(problem.in_type == problem.out_type
                        ? static_cast<const T*>(problem.in)[at]
                        : round_to<T>(element_at<double>(problem.in, at, problem.in_type)));
      }
    });
  };
  ExactMoments<T> total{};
  if (splits == 1) {
    add_split(total, 0);
  } else {
    std::vector<ExactMoments<T>> parts(splits);
    run_workers(splits, [&](int split) { add_split(parts[split], split); });
    for (const ExactMoments<T>& part : parts) total.merge(part);
  }
  return to_bits(total.round(spread_rule(problem)));
}

template <typename Wide, typename Accumulator>
struct ShiftedReducer {
  using Element = Wide;
  using Lane = Accumulator;
  using Arithmetic = UsualArithmetic;

  TORCHOPS_INLINE void add(Lane& lane, Wide element, int64_t) const { lane.add(element); }

  TORCHOPS_INLINE void merge(Lane& lane, const Lane& other) const { lane.merge(other); }
};

template <typename Wide>
struct Spread : ShiftedReducer<Wide, Moments<Wide>> {
  using Lane = Moments<Wide>;
  // The error bound grows with the additions that a term passes through.
  static constexpr int64_t kTermsPerRound = 1 << 14;

  Lane empty_lane(const ReduceProblem& problem, Offsets offsets) const {
    Lane lane{};
    if (problem.reduction != Reduction::Norm) {
      lane.set_shift(element_at<Wide>(problem.in, offsets.in, problem.in_type));
    }
    return lane;
  }

  TORCHOPS_INLINE void add_run(Lane& lane, const Wide* data, int64_t count) const {
    add_side_by_side<sizeof(Wide) == 8 ? 8 : 16>(lane, data, count);
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    const ReduceProblem& problem = tiling.problem;
    const int64_t chain = kTermsPerRound + problem.terms / kTermsPerRound + tiling.plan.splits + 1;
    const SpreadProof<Wide> proof(spread_rule(problem), lesser(chain, problem.terms));
    for (int64_t i = 0; i < tile.width; ++i) {
      const Offsets offsets = tiling.offsets_of(tile, i);
      const SpreadBounds bounds = proof.bounds(lanes.load(i));
      uint64_t bits = round_to_bits(bounds.high, problem.out_type);
      if (bits != round_to_bits(bounds.low, problem.out_type)) {
        bits = visit_float(problem.out_type,
                           [&]<typename T>(T) { return redo_spread<T>(tiling, offsets.in); });
      }
      store_bits(problem.out, offsets.out, size_of(problem.out_type), bits);
    }
  }
};

// Finds each output's largest term in its place.
template <typename Wide>
struct LogSumExp : ShiftedReducer<Wide, ExpSum<Wide>> {
  using Lane = ExpSum<Wide>;

  Lane empty_lane(const ReduceProblem& problem, Offsets offsets) const {
    Lane lane{};
    lane.set_shift(element_at<Wide>(problem.out, offsets.out, problem.out_type));
    return lane;
  }

  TORCHOPS_INLINE void add_run(Lane& lane, const Wide* data, int64_t count) const {
    if constexpr (Lane::kIsDouble) {
      add_side_by_side<8>(lane, data, count);
    } else {
      for (int64_t start = 0; start < count; start += Lane::kTermsPerWord) {
        const int64_t end = lesser(start + Lane::kTermsPerWord, count);
        uint64_t units = 0;
        for (int64_t i = start; i < end; ++i) units += lane.units(data[i]);
        lane.add_units(units);
      }
    }
  }

  TORCHOPS_VECTORIZED static double result_of(Lane lane) { return lane.result(); }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    const DType type = tiling.problem.out_type;
    for (int64_t i = 0; i < tile.width; ++i) {
      store_bits(tiling.problem.out, tiling.offsets_of(tile, i).out, size_of(type),
                 round_to_bits(result_of(lanes.load(i)), type));
    }
  }
};

template <typename Wide>
void reduce_statistic_as(const Tiling& tiling) {
  const bool casts = size_of(tiling.problem.in_type) != sizeof(Wide);
  if (tiling.problem.reduction == Reduction::LogSumExp) {
    return run_reducer(tiling, LogSumExp<Wide>{}, casts);
  }
  run_reducer(tiling, Spread<Wide>{}, casts);
}

}  // namespace

void reduce_statistic(const Tiling& tiling) {
  if (tiling.problem.in_type == DType::Float64) return reduce_statistic_as<double>(tiling);
  reduce_statistic_as<float>(tiling);
}

}  // namespace torchops::cpu
