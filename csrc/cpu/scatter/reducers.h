// What each reduction but the product keeps for one element of the target, and how that becomes
// the result. The table and segment kernels are written once against these.
//
// add() and merge() run while an Arithmetic lives. merge() takes a lane of later updates, at least
// one of them if needs_count(). try_result() takes a positive count, and fails only for a
// floating-point sum that needs an exact redo.
#pragma once

#include "core/numeric/ordering.h"
#include "core/numeric/slot_result.h"
#include "core/problem/scatter.h"
#include "cpu/common/sum_lanes.h"
#include "cpu/common/upward.h"

namespace torchops::cpu {

template <typename T>
struct FloatSum {
  using Element = T;
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  using Lane = std::conditional_t<kIsDouble, SumLane<double>, UpwardLane>;
  using Arithmetic = std::conditional_t<kIsDouble, UsualArithmetic, RoundingUpward>;
  static constexpr Lane kEmpty{};
  SumRule rule;

  bool needs_count() const { return rule.needs_count(); }
  TORCHOPS_INLINE void add(Lane& lane, T term, int64_t /*update*/) const {
    lane.add_real(to_double(term));
  }
  TORCHOPS_INLINE void merge(Lane& lane, Lane later) const { lane.merge(later); }
  TORCHOPS_INLINE bool try_result(Lane lane, T self, int64_t count, T& result) const {
    if constexpr (kIsDouble) {
      return try_slot_result(lane.bounded(), self, count, rule, result);
    } else {
      return try_slot_result(lane.template bounded<T>(), self, count, rule, result);
    }
  }
};

template <typename Bits>
struct BitsLane {
  using Word = Bits;
  Bits bits;
};

// Also serves Set, as a sum that keeps none of its earlier bits.
template <typename Bits>
struct WrappingSum {
  using Element = Bits;
  using Arithmetic = UsualArithmetic;
  using Lane = BitsLane<Bits>;
  static constexpr Lane kEmpty{};
  SumRule rule;
  bool is_signed;
  Bits kept;

  bool needs_count() const { return rule.needs_count(); }
  TORCHOPS_INLINE void add(Lane& lane, Bits term, int64_t /*update*/) const {
    lane.bits = static_cast<Bits>((lane.bits & kept) + term);
  }
  TORCHOPS_INLINE void merge(Lane& lane, Lane later) const { add(lane, later.bits, 0); }
  TORCHOPS_INLINE bool try_result(Lane lane, Bits self, int64_t count, Bits& result) const {
    result = integer_slot_result(lane.bits, self, count, rule, is_signed);
    return true;
  }
};

template <typename Bits>
struct Extreme {
  using Element = Bits;
  using Arithmetic = UsualArithmetic;
  using Lane = BitsLane<Bits>;
  static constexpr Lane kEmpty{};
  Ordering<Bits> ordering;
  bool include_self;

  bool needs_count() const { return true; }
  TORCHOPS_INLINE void add(Lane& lane, Bits term, int64_t /*update*/) const {
    merge(lane, {ordering.key(term)});
  }
  TORCHOPS_INLINE void merge(Lane& lane, Lane later) const {
    lane.bits = greater(lane.bits, later.bits);
  }
  TORCHOPS_INLINE bool try_result(Lane lane, Bits self, int64_t /*count*/, Bits& result) const {
    if (include_self) add(lane, self, 0);
    result = ordering.value(lane.bits);
    return true;
  }
};

template <typename Bits>
struct ExtremeWithPosition {
  using Element = Bits;
  using Arithmetic = UsualArithmetic;
  struct Lane {
    using Word = uint64_t;
    uint64_t key, value, update;
  };
  static constexpr uint64_t kNoUpdate = ~uint64_t{0};
  static constexpr Lane kEmpty{0, 0, kNoUpdate};
  Ordering<Bits> ordering;
  bool include_self;
  int64_t length, inner;

  TORCHOPS_INLINE void add(Lane& lane, Bits term, int64_t update) const {
    merge(lane, {ordering.key_with_equal_zeros(term), term, static_cast<uint64_t>(update)});
  }
  TORCHOPS_INLINE void merge(Lane& lane, Lane later) const {
    const bool wins = (later.key > lane.key) | (lane.update == kNoUpdate);
    lane = {wins ? later.key : lane.key, wins ? later.value : lane.value,
            wins ? later.update : lane.update};
  }
  TORCHOPS_INLINE bool try_result(Lane lane, Bits self, int64_t /*count*/, Bits& result) const {
    result = self_wins(lane, self) ? self : static_cast<Bits>(lane.value);
    return true;
  }
  TORCHOPS_INLINE int64_t position(Lane lane, Bits self) const {
    if (self_wins(lane, self)) return length;
    const auto update = static_cast<int64_t>(lane.update);
    return inner == 1 && update < length ? update : update / inner % length;
  }

 private:
  TORCHOPS_INLINE bool self_wins(Lane lane, Bits self) const {
    return include_self && ordering.key_with_equal_zeros(self) >= lane.key;
  }
};

template <typename Reducer>
inline constexpr bool kIsFloatSum = kIsFloat<typename Reducer::Element>;

template <typename Reducer>
inline constexpr bool kIsUpward = std::is_same_v<typename Reducer::Lane, UpwardLane>;

template <typename Reducer>
inline constexpr bool kHasPosition = requires { &Reducer::position; };

inline bool has_positions(ScatterReduce reduce) {
  return reduce == ScatterReduce::ArgMax || reduce == ScatterReduce::ArgMin;
}

inline bool needs_product_tree(const ScatterProblem& problem) {
  return problem.reduce == ScatterReduce::Prod && problem.dtype != DType::Bool;
}

// Calls visitor(reducer) for a problem that has no positions and needs no product tree.
template <typename Visitor>
decltype(auto) visit_reducer(const ScatterProblem& problem, Visitor&& visitor) {
  using enum ScatterReduce;
  const ScatterReduce reduce = problem.reduce;
  const bool adds = reduce == Sum || reduce == Mean;
  const SumRule rule{problem.include_self, reduce == Mean};
  if (adds && is_floating(problem.dtype)) {
    return visit_float(problem.dtype, [&]<typename T>(T) { return visitor(FloatSum<T>{rule}); });
  }
  return visit_bits(problem.dtype, [&]<typename Bits>(Bits) {
    if (reduce == Set) return visitor(WrappingSum<Bits>{{false, false}, false, 0});
    if (adds && problem.dtype != DType::Bool) {
      return visitor(
          WrappingSum<Bits>{rule, is_signed_integer(problem.dtype), Ordering<Bits>::kAll});
    }
    const auto ordering = Ordering<Bits>::of(problem.dtype, adds || reduce == Amax);
    return visitor(Extreme<Bits>{ordering, problem.include_self});
  });
}

template <typename Reducer>
using LanesOf = Lanes<typename Reducer::Lane>;

// Fewer elements do not fill a vector.
inline constexpr int64_t kMinVectorRun = 4;
// The lanes of this many columns stay in the first-level cache.
inline constexpr int64_t kTileColumns = 512;

template <typename Reducer, bool kPacked, typename Lane = typename Reducer::Lane>
TORCHOPS_OUTLINE void merge_lanes(Reducer reducer, Lanes<Lane, kPacked> lanes,
                                  Lanes<Lane, kPacked> later, int64_t count) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    auto lane = lanes.load(i);
    reducer.merge(lane, later.load(i));
    lanes.store(i, lane);
  }
}

}  // namespace torchops::cpu
