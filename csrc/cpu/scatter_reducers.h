// What each reduction but the product keeps for one element of the target, and how that becomes
// the result. The table and group kernels are written once against these.
//
// merge() takes a lane of later updates, at least one of them if needs_count(). try_result() takes
// a positive count, and fails only for a floating-point sum that needs ExactSum.
#pragma once

#include <vector>

#include "core/ordering.h"
#include "core/scatter_problem.h"
#include "core/slot_result.h"
#include "cpu/sum_lanes.h"

namespace torchops::cpu {

template <typename T>
struct FloatSum {
  using Element = T;
  using Lane = SumLane<T>;
  static constexpr Lane kEmpty{};
  SumRule rule;

  bool needs_count() const { return rule.needs_count(); }
  TORCHOPS_INLINE void add(Lane& lane, T term, int64_t /*update*/) const { lane.add(term); }
  TORCHOPS_INLINE void merge(Lane& lane, Lane later) const { lane.merge(later); }
  TORCHOPS_INLINE bool try_result(Lane lane, T self, int64_t count, T& result) const {
    return try_slot_result(lane.bounded(), self, count, rule, result);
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

template <typename Reducer>
TORCHOPS_INLINE void add_element(const Reducer& reducer, LanesOf<Reducer> lanes, int64_t i,
                                 typename Reducer::Element term, int64_t update) {
  auto lane = lanes.load(i);
  reducer.add(lane, term, update);
  lanes.store(i, lane);
}

template <typename Reducer>
TORCHOPS_INLINE void add_row(const Reducer& reducer, LanesOf<Reducer> lanes,
                             const typename Reducer::Element* row, int64_t count, int64_t update) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) add_element(reducer, lanes, i, row[i], update);
}

template <typename Reducer>
void merge_lanes(Reducer reducer, LanesOf<Reducer> lanes, LanesOf<Reducer> later, int64_t count) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    auto lane = lanes.load(i);
    reducer.merge(lane, later.load(i));
    lanes.store(i, lane);
  }
}

template <typename T>
inline constexpr T kZeroTile[kTileColumns] = {};

// At most kTileColumns evenly spaced elements of the target.
template <typename T>
struct TargetRun {
  const T* self;
  T* out;
  int64_t self_stride, out_stride;
  int64_t first;  // as an element of a contiguous target
  int64_t size;
  int64_t* positions;

  // A run may pass the end of its row if self and out are each one run.
  TargetRun(const ScatterProblem& problem, int64_t key, int64_t column, int64_t size)
      : self(problem.self.data != nullptr ? problem.self.at<T>(key, column) : kZeroTile<T>),
        out(problem.out.at<T>(key, column)),
        self_stride(problem.self.data != nullptr && problem.width > 1 ? problem.self.column_stride
                                                                      : 1),
        out_stride(problem.width > 1 ? problem.out.column_stride : 1),
        first(key * problem.width + column),
        size(size),
        positions(problem.positions) {}
};

// Writes the results of a run whose elements got `count` > 0 updates each. The elements that need
// ExactSum are appended to `unproved`, and their `self` is still there if it is included.
template <typename Reducer, typename T = typename Reducer::Element>
void finish_run(const Reducer reducer, LanesOf<Reducer> lanes, const TargetRun<T> run,
                int64_t count, std::vector<int64_t>& unproved) {
  const auto finish = [&](int64_t i) {
    const T self = run.self[i * run.self_stride];
    if constexpr (kHasPosition<Reducer>) {
      if (run.positions) run.positions[run.first + i] = reducer.position(lanes.load(i), self);
    }
    T result;
    if (reducer.try_result(lanes.load(i), self, count, result)) {
      run.out[i * run.out_stride] = result;
    } else {
      unproved.push_back(run.first + i);
    }
  };
  if constexpr (kIsFloatSum<Reducer>) {
    const SumRule rule = reducer.rule;
    if (run.size >= kMinVectorRun && run.out_stride == 1 &&
        (run.self_stride == 1 || !rule.include_self)) {
      const T* start = rule.include_self ? run.self : kZeroTile<T>;
      const auto try_round = rule.mean ? try_round_lanes<true, T> : try_round_lanes<false, T>;
      BitsOf<T> failed[kTileColumns];
      if (try_round(lanes, start, count + rule.include_self, run.size, run.out, failed)) return;
      for (int64_t i = 0; i < run.size; ++i) {
        if (failed[i] == 0) continue;
        if (lane_steps::may_be_kept<T>(to_bits(start[i]))) {
          finish(i);
        } else {
          unproved.push_back(run.first + i);
        }
      }
      return;
    }
  }
  for (int64_t i = 0; i < run.size; ++i) finish(i);
}

// Writes the result of one element that finish_run() left unproved.
template <typename T>
void finish_exactly(const ScatterProblem& problem, SumRule rule, int64_t key, int64_t column,
                    int64_t count, ExactSum<T>& updates) {
  const TargetRun<T> element(problem, key, column, 1);
  *element.out = slot_result(updates, *element.self, count, rule);
}

}  // namespace torchops::cpu
