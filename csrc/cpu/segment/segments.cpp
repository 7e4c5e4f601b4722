// Reduces updates that are grouped by key: one thread takes a group through lanes that stay in its
// cache, a tile of columns at a time. A group that would hold up the other threads is split among
// them all, and the pieces are merged in order.
#include <algorithm>
#include <mutex>

#include "cpu/scatter/finish.h"
#include "cpu/scatter/strategies.h"
#include "cpu/segment/loops.h"
#include "cpu/segment/redo.h"
#include "cpu/segment/scalar_groups.h"

namespace torchops::cpu {
namespace {

// Groups up to this long are never split: merging the pieces would cost as much as adding them.
constexpr int64_t kUnsplitGroupUpdates = 256;

template <typename Reducer, typename Terms>
class GroupReduction {
  using T = typename Reducer::Element;
  using Word = typename LanesOf<Reducer>::Word;
  static constexpr bool kHasWiderTerms = !std::is_same_v<typename Terms::Term, T>;

 public:
  GroupReduction(const ScatterProblem& problem, const GroupList& list, Reducer reducer,
                 const Terms& terms, bool always_exact)
      : problem_(problem),
        list_(list),
        reducer_(reducer),
        terms_(terms),
        always_exact_(always_exact && kIsFloatSum<Reducer>) {}

  void run(int workers) const {
    const int64_t updates = list_.groups.offsets[list_.count] - list_.groups.offsets[0];
    const int64_t longest_whole =
        workers == 1 || always_exact_
            ? updates
            : greater(updates / (2 * int64_t{workers}), kUnsplitGroupUpdates);
    std::mutex mutex;
    std::vector<int64_t> long_groups;
    for_group_ranges(list_, workers, [&](Range groups) {
      std::vector<int64_t> unproved;
      const auto take = [&](int64_t group) {
        Range places = list_.places(group);
        const int64_t key = list_.key(group);
        prefetch_target(lesser(group + kPrefetchTargets, groups.end - 1));
        if (places.size() == 0) return keep_rows(problem_, {key, key + 1});
        if (problem_.reduce == ScatterReduce::Set) places.begin = places.end - 1;
        if (places.size() <= longest_whole) return reduce_whole(key, places, unproved);
        const std::scoped_lock lock(mutex);
        long_groups.push_back(group);
      };
      if (kIsFloatSum<Reducer> && kIsStored<Terms> && problem_.width == 1 && !always_exact_) {
        std::ranges::for_each(sum_scalar_groups(problem_, list_, groups), take);
        return;
      }
      for (int64_t group = groups.begin; group < groups.end; ++group) take(group);
    });
    for (const int64_t group : long_groups) {
      reduce_split(list_.key(group), list_.places(group), workers);
    }
  }

 private:
  static constexpr int64_t kPrefetchTargets = 4;

  // The keys of a sparse list lie too far apart for the processor to foresee.
  TORCHOPS_INLINE void prefetch_target(int64_t group) const {
    if (list_.keys == nullptr || problem_.self.data == nullptr) return;
    prefetch_row(problem_.self.at<T>(list_.keys[group], 0), problem_.width * int64_t{sizeof(T)});
  }

  Range tile_from(int64_t column) const {
    return {column, lesser(column + kTileColumns, problem_.width)};
  }

  // A shortcut for a group of one update, which is common and needs no lanes.
  bool try_one_update(Range places, int64_t column, const TargetRun<T>& run) const {
    if constexpr (kIsFloatSum<Reducer> && kIsStored<Terms>) {
      if (places.size() > 1 || terms_.weights != nullptr || reducer_.needs_count() ||
          run.self_stride != 1 || run.out_stride != 1) {
        return false;
      }
      alignas(64) T staged[kTileColumns];
      terms_.prefetch(places.begin, column, run.size);
      const T* row = terms_.run(terms_.update(places.begin), column, run.size, staged);
      add_single_terms(run.self, row, run.size, run.out);
    }
    return kIsFloatSum<Reducer> && kIsStored<Terms>;
  }

  void redo(int64_t key, Range places, std::vector<int64_t>& unproved, int workers) const {
    if constexpr (kIsFloatSum<Reducer>) {
      redo_group<T>(problem_, terms_.of_group(key, places), key, places, unproved, workers,
                    always_exact_);
    }
  }

  void reduce_whole(int64_t key, Range places, std::vector<int64_t>& unproved) const {
    alignas(64) Word words[LanesOf<Reducer>::words_for(kTileColumns)];
    const LanesOf<Reducer> lanes{words, LanesOf<Reducer>::stride_for(kTileColumns)};
    for (int64_t column = 0; column < problem_.width; column += kTileColumns) {
      const Range tile = tile_from(column);
      const TargetRun<T> run(problem_, key, column, tile.size());
      if (always_exact_) {
        for (int64_t i = 0; i < run.size; ++i) unproved.push_back(run.first + i);
      } else if (!try_one_update(places, column, run)) {
        reduce_group_tile(reducer_, terms_.of_group(key, places), places, tile, lanes);
        finish_run<kHasWiderTerms>(reducer_, lanes, run, places.size(), unproved);
      }
      if (unproved.empty()) continue;
      redo(key, places, unproved, 1);
      unproved.clear();
    }
  }

  void reduce_split(int64_t key, Range places, int workers) const {
    const int64_t words_each = LanesOf<Reducer>::words_for(problem_.width);
    const int pieces = static_cast<int>(lesser<int64_t>(workers, places.size()));
    const Buffer<Word> words(pieces * words_each);
    const auto lanes_of = [&](int piece) {
      return LanesOf<Reducer>{&words[piece * words_each],
                              LanesOf<Reducer>::stride_for(problem_.width)};
    };
    run_workers(pieces, [&](int piece) {
      for (int64_t column = 0; column < problem_.width; column += kTileColumns) {
        reduce_group_tile(reducer_, terms_.of_group(key, places), share_of(places, pieces, piece),
                          tile_from(column), lanes_of(piece).from(column));
      }
    });
    std::vector<int64_t> unproved;
    run_workers(1, [&](int) {
      for (int piece = 1; piece < pieces; ++piece) {
        [[maybe_unused]] const typename Reducer::Arithmetic arithmetic{};
        merge_lanes(reducer_, lanes_of(0), lanes_of(piece), problem_.width);
      }
      for (int64_t column = 0; column < problem_.width; column += kTileColumns) {
        const TargetRun<T> run(problem_, key, column, tile_from(column).size());
        finish_run<kHasWiderTerms>(reducer_, lanes_of(0).from(column), run, places.size(),
                                   unproved);
      }
      if (!unproved.empty()) redo(key, places, unproved, pieces);
    });
  }

  const ScatterProblem& problem_;
  const GroupList& list_;
  Reducer reducer_;
  Terms terms_;
  bool always_exact_;
};

void sum_computed_groups(const ScatterProblem& problem, const GroupList& list, int workers,
                         bool always_exact) {
  const SumRule rule{problem.include_self, problem.reduce == ScatterReduce::Mean};
  visit_float(problem.dtype, [&]<typename T>(T) {
    const auto sum = [&]<typename Term>(Term) {
      const StagedTerms<Term> terms{problem.computed, list.groups.order};
      GroupReduction(problem, list, FloatSum<T>{rule}, terms, always_exact).run(workers);
    };
    if constexpr (sizeof(T) == 2) {
      if (problem.computed->has_wider_terms) return sum(float{});
    }
    sum(T{});
  });
}

}  // namespace

void reduce_groups(const ScatterProblem& problem, const GroupList& list, int workers,
                   bool always_exact) {
  if (problem.computed != nullptr) {
    sum_computed_groups(problem, list, workers, always_exact);
    return;
  }
  const auto reduce = [&]<typename Reducer>(Reducer reducer) {
    const auto terms = terms_of<typename Reducer::Element>(problem, list);
    GroupReduction(problem, list, reducer, terms, always_exact).run(workers);
  };
  if (!has_positions(problem.reduce)) {
    visit_reducer(problem, reduce);
    return;
  }
  visit_bits(problem.dtype, [&]<typename Bits>(Bits) {
    reduce(ExtremeWithPosition<Bits>{
        Ordering<Bits>::of(problem.dtype, problem.reduce == ScatterReduce::ArgMax),
        problem.include_self, problem.index.length, problem.index.inner});
  });
}

}  // namespace torchops::cpu
