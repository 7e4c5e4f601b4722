// A thread takes whole lines. It advances some neighbouring lines a block of terms at a time, so
// that columns share the cache lines that they read and write.
#include "cpu/scan/scan.h"

#include <algorithm>
#include <array>

#include "core/numeric/running_sum.h"
#include "core/problem/thresholds.h"
#include "cpu/common/sum_lanes.h"
#include "cpu/common/upward.h"

namespace torchops::cpu {
namespace {

// A cache line of float32 columns, and few enough rows of them for the first-level cache.
constexpr int64_t kTileLines = 16;
constexpr int64_t kBlockTerms = 256;

// Each scanner writes the prefixes at [begin, end) of one line, and says whether all are proved.

template <typename Bits>
struct IntegerScanner {
  Bits sum = 0;

  bool advance(Line<const Bits> terms, Line<Bits> prefixes, int64_t begin, int64_t end) {
    Bits running = sum;
    for (int64_t i = begin; i < end; ++i) prefixes[i] = running += terms[i];
    sum = running;
    return true;
  }
};

struct DoubleScanner {
  SumLane<double> sum{};

  bool advance(Line<const double> terms, Line<double> prefixes, int64_t begin, int64_t end) {
    SumLane<double> running = sum;
    bool all_proved = true;
    for (int64_t i = begin; i < end; ++i) {
      running.add(terms[i]);
      double result = 0;
      const bool proved = running.bounded().try_round(result);
      prefixes[i] = proved ? result : from_bits<double>(kUnprovedPrefix<double>);
      all_proved &= proved;
    }
    sum = running;
    return all_proved;
  }
};

// Under RoundingUpward. The block's own sums start from zero, where additions seldom round.
template <typename T>
TORCHOPS_LANE_KERNEL void bound_prefixes(Line<const T> terms, int64_t count,
                                         const UpwardLane& before, Lanes<UpwardLane> prefixes,
                                         UpwardLane& total) {
  const UpwardLane start = before;
  UpwardLane own{};
  for (int64_t i = 0; i < count; ++i) {
    own.add_real(to_double(terms[i]));
    UpwardLane prefix = start;
    prefix.merge(own);
    prefixes.store(i, prefix);
  }
  total = own;
}

template <typename T>
struct FloatScanner {
  RunningSum<T> sum{};

  bool advance(Line<const T> terms, Line<T> prefixes, int64_t begin, int64_t end) {
    static_assert(kUnproved<T> == kUnprovedPrefix<T>);
    double words[2 * kBlockTerms];
    const Lanes<UpwardLane> lanes{words, kBlockTerms};
    const BoundedSum<T> before = begin == 0 ? BoundedSum<T>{} : sum.interval();
    const UpwardLane start{before.high, -before.low};
    UpwardLane total{};
    {
      const RoundingUpward upward;
      bound_prefixes<T>({&terms[begin], terms.stride}, end - begin, start, lanes, total);
    }
    if (end - begin == kBlockTerms) sum.merge(total.bounded<T>());
    BitsOf<T> results[kBlockTerms];
    const bool all_proved = round_lanes<T>(lanes, end - begin, 1, results);
    for (int64_t i = begin; i < end; ++i) prefixes[i] = from_bits<T>(results[i - begin]);
    return all_proved;
  }
};

template <typename T>
using Scanner =
    std::conditional_t<std::is_same_v<T, double>, DoubleScanner,
                       std::conditional_t<kIsFloat<T>, FloatScanner<T>, IntegerScanner<T>>>;

// For each line of a tile, where its last block with an unproved prefix ends; 0 for none.
using UnprovedEnds = std::array<int64_t, kTileLines>;

// The lines (o, first) ... (o, first + count - 1). Stores nothing for those with an end in
// `withheld`.
template <typename T>
UnprovedEnds advance_tile(const ScanProblem& problem, int64_t o, int64_t first, int64_t count,
                          const UnprovedEnds& withheld) {
  std::array<Scanner<T>, kTileLines> scanners;
  UnprovedEnds ends{};
  T discarded{};
  for (int64_t begin = 0; begin < problem.length; begin += kBlockTerms) {
    const int64_t end = std::min(begin + kBlockTerms, problem.length);
    for (int64_t i = 0; i < count; ++i) {
      const Line<T> prefixes =
          withheld[i] == 0 ? problem.output<T>(o, first + i) : Line<T>{&discarded, 0};
      if (!scanners[i].advance(problem.input<T>(o, first + i), prefixes, begin, end)) ends[i] = end;
    }
  }
  return ends;
}

template <typename T>
void scan_tile(const ScanProblem& problem, int64_t o, int64_t first, int64_t count) {
  UnprovedEnds ends{};
  if (problem.needs_trial<T>()) {
    ends.fill(problem.length);
    ends = advance_tile<T>(problem, o, first, count, ends);
  }
  ends = advance_tile<T>(problem, o, first, count, ends);
  if constexpr (kIsFloat<T>) {
    for (int64_t i = 0; i < count; ++i) {
      if (ends[i] == 0) continue;
      redo_prefixes<T>({}, problem.input<T>(o, first + i), problem.output<T>(o, first + i), 0,
                       problem.needs_trial<T>() ? problem.length : ends[i]);
    }
  }
}

}  // namespace

void scan(const ScanProblem& problem) {
  const int64_t tiles = ceil_div(problem.inner, kTileLines);
  const int64_t tile_terms = problem.length * std::min(problem.inner, kTileLines);
  visit_scan_type(problem.dtype, [&]<typename T>(T) {
    parallel_for(problem.outer * tiles, ceil_div(thresholds::kElementwiseGrain, tile_terms),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t tile = begin; tile < end; ++tile) {
                     const int64_t first = tile % tiles * kTileLines;
                     scan_tile<T>(problem, tile / tiles, first,
                                  std::min(kTileLines, problem.inner - first));
                   }
                 });
  });
}

}  // namespace torchops::cpu
