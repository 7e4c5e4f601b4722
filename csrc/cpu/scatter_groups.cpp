// Reduces updates that are grouped by key: one thread takes a group through lanes that stay in its
// cache, a tile of columns at a time. A group that would hold up the other threads is split among
// them all, and the pieces are merged in order.
#include <algorithm>
#include <mutex>

#include "core/thresholds_cpu_scatter.h"
#include "cpu/scatter_gather.h"
#include "cpu/scatter_strategies.h"

namespace torchops::cpu {
namespace {

template <typename Reducer>
class GroupReduction {
  using T = typename Reducer::Element;
  using Word = typename LanesOf<Reducer>::Word;

 public:
  GroupReduction(const ScatterProblem& problem, const GroupList& list, Reducer reducer,
                 bool always_exact)
      : problem_(problem),
        list_(list),
        reducer_(reducer),
        terms_{problem.src, list.groups.order, problem.source_rows,
               static_cast<const T*>(problem.weights), list.groups.offsets[list.count] - 1},
        always_exact_(always_exact && kIsFloatSum<Reducer>) {}

  void run(int workers) const {
    const int64_t updates = list_.groups.offsets[list_.count] - list_.groups.offsets[0];
    const int64_t longest_whole =
        workers == 1 || always_exact_
            ? updates
            : greater(updates / (2 * int64_t{workers}), thresholds::kCpuUnsplitGroupUpdates);
    std::mutex mutex;
    std::vector<int64_t> long_groups;
    for_group_ranges(list_, workers, [&](Range groups) {
      std::vector<int64_t> unproved;
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        Range places = list_.places(group);
        const int64_t key = list_.key(group);
        if (places.size() == 0) {
          keep_rows(problem_, {key, key + 1});
          continue;
        }
        if (problem_.reduce == ScatterReduce::Set) places.begin = places.end - 1;
        if (places.size() <= longest_whole) {
          reduce_whole(key, places, unproved);
        } else {
          const std::scoped_lock lock(mutex);
          long_groups.push_back(group);
        }
      }
    });
    for (const int64_t group : long_groups) {
      reduce_split(list_.key(group), list_.places(group), workers);
    }
  }

 private:
  Range tile_from(int64_t column) const {
    return {column, lesser(column + kTileColumns, problem_.width)};
  }

  void reduce_whole(int64_t key, Range places, std::vector<int64_t>& unproved) const {
    alignas(64) Word words[LanesOf<Reducer>::words_for(kTileColumns)];
    const LanesOf<Reducer> lanes{words, LanesOf<Reducer>::stride_for(kTileColumns)};
    for (int64_t column = 0; column < problem_.width; column += kTileColumns) {
      const Range tile = tile_from(column);
      const TargetRun<T> run(problem_, key, column, tile.size());
      if (always_exact_) {
        for (int64_t i = 0; i < run.size; ++i) unproved.push_back(run.first + i);
      } else {
        gather_tile(reducer_, terms_, places, tile, lanes);
        finish_run(reducer_, lanes, run, places.size(), unproved);
      }
      if (!unproved.empty()) redo_whole(key, places, unproved);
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
        gather_tile(reducer_, terms_, piece_of(places, pieces, piece), tile_from(column),
                    lanes_of(piece).from(column));
      }
    });
    std::vector<int64_t> unproved;
    run_workers(1, [&](int) {
      for (int piece = 1; piece < pieces; ++piece) {
        merge_lanes(reducer_, lanes_of(0), lanes_of(piece), problem_.width);
      }
      for (int64_t column = 0; column < problem_.width; column += kTileColumns) {
        const TargetRun<T> run(problem_, key, column, tile_from(column).size());
        finish_run(reducer_, lanes_of(0).from(column), run, places.size(), unproved);
      }
    });
    redo_split(key, places, pieces, unproved);
  }

  static Range piece_of(Range places, int pieces, int piece) {
    const Range share = share_of(places.size(), pieces, piece);
    return {places.begin + share.begin, places.begin + share.end};
  }

  // The exact accumulators that one pass over a group fills.
  static constexpr int64_t kExactBatch = 32;

  template <typename Sum>
  void add_exactly(int64_t key, Range places, const int64_t* elements, int64_t count,
                   Sum* sums) const {
    const Terms<T> terms = terms_;
    const int64_t row_start = key * problem_.width;
    std::fill_n(sums, count, Sum{});
    for (int64_t place = places.begin; place < places.end; ++place) {
      const int64_t update = terms.update(place);
      const T* row = terms.row(update, 0);
      for (int64_t i = 0; i < count; ++i) {
        sums[i].add(
            terms.weighted(row[(elements[i] - row_start) * terms.src.column_stride], update));
      }
    }
  }

  // Empties `unproved`.
  void redo_whole(int64_t key, Range places, std::vector<int64_t>& unproved) const {
    if constexpr (kIsFloatSum<Reducer>) {
      ExactSum<T> sums[kExactBatch];
      for (int64_t first = 0; first < std::ssize(unproved); first += kExactBatch) {
        const int64_t count = lesser(kExactBatch, std::ssize(unproved) - first);
        add_exactly(key, places, &unproved[first], count, sums);
        for (int64_t i = 0; i < count; ++i) {
          finish_exactly(problem_, reducer_.rule, key, unproved[first + i] - key * problem_.width,
                         places.size(), sums[i]);
        }
      }
    }
    unproved.clear();
  }

  void redo_split(int64_t key, Range places, int pieces,
                  const std::vector<int64_t>& unproved) const {
    if constexpr (kIsFloatSum<Reducer>) {
      for (int64_t first = 0; first < std::ssize(unproved); first += kTileColumns) {
        const int64_t count = lesser(kTileColumns, std::ssize(unproved) - first);
        const Buffer<ExactSum<T>> sums(pieces * count);
        run_workers(pieces, [&](int piece) {
          add_exactly(key, piece_of(places, pieces, piece), &unproved[first], count,
                      &sums[piece * count]);
        });
        for (int64_t i = 0; i < count; ++i) {
          for (int piece = 1; piece < pieces; ++piece) sums[i].merge(sums[piece * count + i]);
          finish_exactly(problem_, reducer_.rule, key, unproved[first + i] - key * problem_.width,
                         places.size(), sums[i]);
        }
      }
    }
  }

  const ScatterProblem& problem_;
  const GroupList& list_;
  Reducer reducer_;
  Terms<T> terms_;
  bool always_exact_;
};

}  // namespace

void reduce_groups(const ScatterProblem& problem, const GroupList& list, int workers,
                   bool always_exact) {
  const auto reduce = [&](auto reducer) {
    GroupReduction(problem, list, reducer, always_exact).run(workers);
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
