// Turns the lanes of a scatter into results.
#pragma once

#include <vector>

#include "core/numeric/wider_terms.h"
#include "cpu/scatter/reducers.h"

namespace torchops::cpu {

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

// Whether `self` is -0 or a NaN. Adding would change its bits, which a scatter keeps if the updates
// total zero.
template <typename T>
TORCHOPS_INLINE bool may_be_kept(T self) {
  const bool is_a_nan = is_nan(self);
  return (to_bits(self) == Format<T>::kSign) | is_a_nan;  // No branch, so that loops vectorize.
}

// totals[i] = lanes[i] + start[i], under RoundingUpward. Returns whether any start may be kept.
template <typename T, bool kPacked>
TORCHOPS_WIDE_LANE_KERNEL bool add_starts(Lanes<UpwardLane, kPacked> lanes, const T* start,
                                          int64_t count, Lanes<UpwardLane> totals) {
  BitsOf<T> kept = 0;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    UpwardLane lane = lanes.load(i);
    lane.add_real(to_double(start[i]));
    totals.store(i, lane);
    kept |= may_be_kept(start[i]) ? 1 : 0;
  }
  return kept != 0;
}

// results[i] = (lanes[i] + start[i]) / divisor, or kUnproved. False if any is unproved, or if a
// start may be kept, in which case its result does not count.
template <typename T, bool kPacked>
bool round_with_starts(Lanes<UpwardLane, kPacked> lanes, const T* start, int64_t count,
                       int64_t divisor, BitsOf<T>* results) {
  if constexpr (!kPacked) {
    if (start == kZeroTile<T>) return round_lanes<T>(lanes, count, divisor, results);
  }
  alignas(64) double words[Lanes<UpwardLane>::words_for(kTileColumns)];
  const Lanes<UpwardLane> totals{words, Lanes<UpwardLane>::stride_for(kTileColumns)};
  bool any_kept;
  {
    const RoundingUpward upward;
    any_kept = add_starts(lanes, start, count, totals);
  }
  return round_lanes<T>(totals, count, divisor, results) && !any_kept;
}

bool round_with_starts(Lanes<SumLane<double>> lanes, const double* start, int64_t count,
                       int64_t divisor, uint64_t* results);

// out[i] = the sum that includes self[i] and has the one update terms[i]. `out` may be `self`.
template <typename T>
void add_single_terms(const T* self, const T* terms, int64_t count, T* out);

// Writes the results of a run whose elements got `count` > 0 updates each. The elements that need
// an exact redo are appended to `unproved`, and their `self` is still there if it is included.
// Terms wider than T are rounded one at a time, since round_lanes() relies on a sum being a
// multiple of T's quantum.
template <bool kHasWiderTerms = false, typename Reducer, bool kPacked,
          typename T = typename Reducer::Element>
void finish_run(const Reducer reducer, Lanes<typename Reducer::Lane, kPacked> lanes,
                const TargetRun<T> run, int64_t count, std::vector<int64_t>& unproved) {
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
  if constexpr (kIsFloatSum<Reducer> && !kHasWiderTerms) {
    const SumRule rule = reducer.rule;
    if (run.size >= kMinVectorRun && run.out_stride == 1 &&
        (run.self_stride == 1 || !rule.include_self)) {
      const T* start = rule.include_self ? run.self : kZeroTile<T>;
      alignas(64) BitsOf<T> results[kTileColumns];
      const int64_t divisor = rule.mean ? count + rule.include_self : 1;
      if (round_with_starts(lanes, start, run.size, divisor, results)) {
        memcpy(run.out, results, run.size * sizeof(T));
        return;
      }
      for (int64_t i = 0; i < run.size; ++i) {
        if (may_be_kept(start[i])) {
          finish(i);
        } else if (results[i] == kUnproved<T>) {
          unproved.push_back(run.first + i);
        } else {
          run.out[i] = from_bits<T>(results[i]);
        }
      }
      return;
    }
  }
  for (int64_t i = 0; i < run.size; ++i) finish(i);
}

// Writes the result of one element that finish_run() left unproved.
template <typename Term, typename T = Term>
void finish_exactly(const ScatterProblem& problem, SumRule rule, int64_t key, int64_t column,
                    int64_t count, ExactSum<Term>& updates) {
  const TargetRun<T> element(problem, key, column, 1);
  *element.out = slot_result(updates, *element.self, count, rule);
}

}  // namespace torchops::cpu
