// Adds updates, in the order they come, to a table with a lane for each element of the target.
// Several threads each fill their own table from a run of the updates; the tables are merged in
// order. Sums that stay unproved are redone by another pass.
#include "cpu/scatter/table.h"

#include <algorithm>

#include "cpu/reduce/cast.h"
#include "cpu/scatter/finish.h"
#include "cpu/scatter/key_reader.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {
namespace {

// The two ends of an interval share a cache line, and one vector addition.
template <typename Reducer>
using TableLanes = Lanes<typename Reducer::Lane, kIsUpward<Reducer>>;

template <typename Reducer, bool kPacked, typename T>
TORCHOPS_INLINE void add_element(const Reducer& reducer,
                                 Lanes<typename Reducer::Lane, kPacked> lanes, int64_t i, T term) {
  if constexpr (kPacked) {
    using Ends = double __attribute__((vector_size(16)));
    const double wide = term;
    *reinterpret_cast<Ends*>(&lanes.word(i, 0)) += Ends{wide, wide} * Ends{1, -1};
  } else {
    auto lane = lanes.load(i);
    reducer.add(lane, term, 0);
    lanes.store(i, lane);
  }
}

template <typename Reducer, typename T>
TORCHOPS_INLINE void add_row(const Reducer& reducer, TableLanes<Reducer> lanes, const T* row,
                             int64_t width) {
  int64_t column = 0;
  if constexpr (kIsUpward<Reducer>) {  // A compiler would take the packed lanes apart and back.
    using Doubles = double __attribute__((vector_size(32), aligned(16)));
    constexpr Doubles kSigns{1, -1, 1, -1};
    for (; column + 4 <= width; column += 4) {
      const Doubles terms{row[column], row[column + 1], row[column + 2], row[column + 3]};
      auto* ends = reinterpret_cast<Doubles*>(&lanes.word(column, 0));
      ends[0] += Doubles{terms[0], terms[0], terms[1], terms[1]} * kSigns;
      ends[1] += Doubles{terms[2], terms[2], terms[3], terms[3]} * kSigns;
    }
  }
  TORCHOPS_INDEPENDENT
  for (; column < width; ++column) add_element(reducer, lanes, column, row[column]);
}

template <typename Reducer>
TORCHOPS_LANE_KERNEL void add_block(const Reducer reducer, const Rows src, int64_t width,
                                    const int64_t* keys, Range block, TableLanes<Reducer> lanes) {
  using T = typename Reducer::Element;
  const int64_t size = block.end - block.begin;
  const T* row = src.at<T>(block.begin, 0);
  if (width == 1) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; ++i)
      add_element(reducer, lanes, keys[i], row[i * src.row_stride]);
  } else if (width >= kMinVectorRun && src.column_stride == 1) {
    for (int64_t i = 0; i < size; ++i, row += src.row_stride) {
      prefetch_ahead(row);
      add_row(reducer, lanes.from(keys[i] * width), row, width);
    }
  } else {
    for (int64_t column = 0; column < width; ++column, row += src.column_stride) {
      for (int64_t i = 0; i < size; ++i) {
        add_element(reducer, lanes, keys[i] * width + column, row[i * src.row_stride]);
      }
    }
  }
}

// 16-bit terms are widened first, in vectors where they are contiguous.
template <typename T>
void add_widened_block(const ScatterProblem& problem, const int64_t* keys, Range block,
                       Lanes<UpwardLane, true> lanes) {
  constexpr int64_t kColumns = 16;
  const TermCast cast{problem.dtype, DType::Float32, sizeof(T), false, false};
  const Rows& src = problem.src;
  const int64_t width = problem.width;
  alignas(64) float terms[kKeyBlock * kColumns];
  if (width <= kColumns && is_one_run(src, width)) {
    cast_terms(cast, src.at<T>(block.begin, 0), 1, block.size() * width, terms);
    return add_block(FloatSum<float>{}, {terms, width, 1}, width, keys, {0, block.size()}, lanes);
  }
  int64_t first_lanes[kKeyBlock];
  for (int64_t i = 0; i < block.size(); ++i) first_lanes[i] = keys[i] * width;
  for (int64_t column = 0; column < width; ++column) {
    cast_terms(cast, src.at<T>(block.begin, column), src.row_stride, block.size(), terms);
    add_block(FloatSum<float>{}, {terms, 1, 1}, 1, first_lanes, {0, block.size()},
              lanes.from(column));
  }
}

template <typename Reducer>
class TableScatter {
  using T = typename Reducer::Element;
  using Word = typename LanesOf<Reducer>::Word;

 public:
  TableScatter(const ScatterProblem& problem, Reducer reducer, std::span<Table> tables)
      : problem_(problem),
        reducer_(reducer),
        tables_(tables),
        workers_(static_cast<int>(tables.size())),
        keys_(problem.index.keys()),
        width_(problem.width) {}

  bool run() const {
    std::atomic<bool> in_range{true};
    run_workers(workers_, [&](int worker) {
      if (!fill(tables_[worker], updates_of(worker))) in_range = false;
    });
    if (!in_range) return false;
    run_workers(workers_, [&](int worker) {
      const Range keys = share_of(keys_, workers_, worker);
      merge(keys);
      finish(keys, tables_[worker].unproved);
    });
    if constexpr (kIsFloatSum<Reducer>) redo_unproved();
    return true;
  }

 private:
  Range updates_of(int worker) const {
    return share_of(problem_.index.updates(), workers_, worker);
  }

  TableLanes<Reducer> lanes_of(const Table& table, int64_t key) const {
    const TableLanes<Reducer> lanes{reinterpret_cast<Word*>(table.words.data()),
                                    LanesOf<Reducer>::stride_for(keys_ * width_)};
    return lanes.from(key * width_);
  }

  bool fill(Table& table, Range updates) const {
    if (table.capacity < keys_) {
      table.capacity = keys_;
      table.words = Buffer<char>(LanesOf<Reducer>::words_for(keys_ * width_) * sizeof(Word));
      if (reducer_.needs_count()) table.counts = Buffer<int64_t>(keys_);
    }
    table.unproved.clear();
    const TableLanes<Reducer> lanes = lanes_of(table, 0);
    lanes.fill(keys_ * width_, Reducer::kEmpty);
    int64_t* counts = table.counts.data();
    if (counts != nullptr) std::fill_n(counts, keys_, 0);
    [[maybe_unused]] const typename Reducer::Arithmetic arithmetic{};
    return for_key_blocks(problem_.index, updates, [&](const int64_t* keys, Range block) {
      if constexpr (kIsUpward<Reducer> && sizeof(T) < sizeof(float)) {
        add_widened_block<T>(problem_, keys, block, lanes);
      } else {
        add_block(reducer_, problem_.src, width_, keys, block, lanes);
      }
      if (counts == nullptr) return;
      for (int64_t i = 0; i < block.size(); ++i) ++counts[keys[i]];
    });
  }

  void merge(Range keys) const {
    const Table& total = tables_[0];
    [[maybe_unused]] const typename Reducer::Arithmetic arithmetic{};
    for (const Table& later : tables_.subspan(1)) {
      if (!reducer_.needs_count()) {
        merge_lanes(reducer_, lanes_of(total, keys.begin), lanes_of(later, keys.begin),
                    keys.size() * width_);
        continue;
      }
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        if (later.counts[key] == 0) continue;
        total.counts[key] += later.counts[key];
        merge_lanes(reducer_, lanes_of(total, key), lanes_of(later, key), width_);
      }
    }
  }

  int64_t count_of(int64_t key) const {
    return reducer_.needs_count() ? tables_[0].counts[key] : 1;
  }

  void finish(Range keys, std::vector<int64_t>& unproved) const {
    const auto finish_from = [&](int64_t key, int64_t elements) {
      for (int64_t first = 0; first < elements; first += kTileColumns) {
        const int64_t size = lesser(kTileColumns, elements - first);
        const TargetRun<T> run(problem_, key + first / width_, first % width_, size);
        finish_run(reducer_, lanes_of(tables_[0], key).from(first), run, count_of(key), unproved);
      }
    };
    if (!reducer_.needs_count() && is_one_run(problem_.self, width_) &&
        is_one_run(problem_.out, width_)) {
      finish_from(keys.begin, keys.size() * width_);
      return;
    }
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (count_of(key) == 0) {
        keep_rows(problem_, {key, key + 1});
      } else if (width_ <= kTileColumns) {  // Spares the divisions.
        finish_run(reducer_, lanes_of(tables_[0], key), TargetRun<T>(problem_, key, 0, width_),
                   count_of(key), unproved);
      } else {
        finish_from(key, width_);
      }
    }
  }

  void redo_unproved() const {
    std::vector<int64_t>& unproved = tables_[0].unproved;
    for (const Table& table : tables_.subspan(1)) {
      unproved.insert(unproved.end(), table.unproved.begin(), table.unproved.end());
    }
    if (!unproved.empty()) redo_in_pools(problem_, unproved, tables_[0].counts.data(), workers_);
  }

  const ScatterProblem& problem_;
  Reducer reducer_;
  std::span<Table> tables_;
  int workers_;
  int64_t keys_, width_;
};

}  // namespace

bool run_tables(const ScatterProblem& problem, std::span<Table> tables) {
  return visit_reducer(problem,
                       [&](auto reducer) { return TableScatter(problem, reducer, tables).run(); });
}

bool scatter_table(const ScatterProblem& problem, int workers) {
  std::vector<Table> tables(workers);
  return run_tables(problem, tables);
}

}  // namespace torchops::cpu
