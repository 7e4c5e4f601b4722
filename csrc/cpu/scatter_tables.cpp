// Adds updates, in the order they come, to a table with a lane for each element of the target.
// Several threads each fill their own table from a run of the updates; the tables are merged in
// order. Sums that stay unproved are redone in ExactSum: a few by another pass, and many by
// grouping the updates, which needs one accumulator at a time.
//
// A target too large for that is cut into ranges of keys. Each range is a scatter of its own, which
// one thread takes through one table.
#include <algorithm>
#include <bit>
#include <span>

#include "core/thresholds.h"
#include "cpu/scatter.h"
#include "cpu/scatter_keys.h"
#include "cpu/scatter_reducers.h"
#include "cpu/scatter_rows.h"
#include "cpu/scatter_strategies.h"

namespace torchops::cpu {
namespace {

// One worker's memory, which it keeps from one range of keys to the next.
struct Table {
  int64_t capacity = 0;  // in keys
  std::shared_ptr<void> words;
  Buffer<int64_t> counts;
  std::vector<int64_t> unproved;
};

template <typename Reducer>
TORCHOPS_VECTORIZED void add_block(const Reducer reducer, const Rows src, int64_t width,
                                   const int64_t* keys, Range block, LanesOf<Reducer> lanes) {
  using T = typename Reducer::Element;
  const int64_t size = block.end - block.begin;
  const T* row = src.at<T>(block.begin, 0);
  if (width == 1) {
    for (int64_t i = 0; i < size; ++i) {
      add_element(reducer, lanes, keys[i], row[i * src.row_stride], 0);
    }
  } else if (width >= kMinVectorRun && src.column_stride == 1) {
    for (int64_t i = 0; i < size; ++i) {
      add_row(reducer, lanes.from(keys[i] * width), row + i * src.row_stride, width, 0);
    }
  } else {
    for (int64_t column = 0; column < width; ++column, row += src.column_stride) {
      for (int64_t i = 0; i < size; ++i) {
        add_element(reducer, lanes, keys[i] * width + column, row[i * src.row_stride], 0);
      }
    }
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

  LanesOf<Reducer> lanes_of(const Table& table, int64_t key) const {
    return {static_cast<Word*>(table.words.get()) + key * width_,
            LanesOf<Reducer>::stride_for(keys_ * width_)};
  }

  bool fill(Table& table, Range updates) const {
    if (table.capacity < keys_) {
      table.capacity = keys_;
      table.words = allocate(LanesOf<Reducer>::words_for(keys_ * width_) * sizeof(Word));
      if (reducer_.needs_count()) table.counts = Buffer<int64_t>(keys_);
    }
    table.unproved.clear();
    const LanesOf<Reducer> lanes = lanes_of(table, 0);
    lanes.fill(keys_ * width_, Reducer::kEmpty);
    int64_t* counts = table.counts.data();
    if (counts != nullptr) std::fill_n(counts, keys_, 0);
    return for_key_blocks(problem_.index, updates, [&](const int64_t* keys, Range block) {
      add_block(reducer_, problem_.src, width_, keys, block, lanes);
      if (counts == nullptr) return;
      for (int64_t i = 0; i < block.size(); ++i) ++counts[keys[i]];
    });
  }

  void merge(Range keys) const {
    const Table& total = tables_[0];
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
    if (unproved.empty()) return;
    const int64_t pool_bytes = workers_ * std::ssize(unproved) * int64_t{sizeof(ExactSum<T>)};
    if (pool_bytes <= problem_.index.updates() * thresholds::kCpuExactPoolBytesPerUpdate) {
      redo_in_pool(unproved);
    } else {
      redo_in_groups(problem_, unproved, workers_);
    }
  }

  void redo_in_pool(std::span<const int64_t> elements) const {
    const int64_t count = std::ssize(elements);
    std::vector<int32_t> sum_of_element(keys_ * width_, -1);
    for (int32_t i = 0; i < count; ++i) sum_of_element[elements[i]] = i;
    const int64_t sums_each = count + 1;  // One spare keeps workers out of each other's lines.
    const Buffer<ExactSum<T>> pool(workers_ * sums_each);
    run_workers(workers_, [&](int worker) {
      ExactSum<T>* sums = &pool[worker * sums_each];
      std::fill_n(sums, count, ExactSum<T>{});
      for_key_blocks(problem_.index, updates_of(worker),
                     [sums, src = problem_.src, width = width_, sum_of = sum_of_element.data()](
                         const int64_t* keys, Range block) {
                       for (int64_t column = 0; column < width; ++column) {
                         for (int64_t i = 0; i < block.size(); ++i) {
                           const int32_t sum = sum_of[keys[i] * width + column];
                           if (sum >= 0) sums[sum].add(*src.at<T>(block.begin + i, column));
                         }
                       }
                     });
    });
    run_workers(workers_, [&](int worker) {
      const Range share = share_of(count, workers_, worker);
      for (int64_t i = share.begin; i < share.end; ++i) {
        for (int other = 1; other < workers_; ++other) pool[i].merge(pool[other * sums_each + i]);
        const int64_t key = elements[i] / width_;
        finish_exactly(problem_, reducer_.rule, key, elements[i] % width_, count_of(key), pool[i]);
      }
    });
  }

  const ScatterProblem& problem_;
  Reducer reducer_;
  std::span<Table> tables_;
  int workers_;
  int64_t keys_, width_;
};

bool run_tables(const ScatterProblem& problem, std::span<Table> tables) {
  return visit_reducer(problem,
                       [&](auto reducer) { return TableScatter(problem, reducer, tables).run(); });
}

Rows rows_from(const Rows& rows, int64_t first, DType type) {
  if (rows.data == nullptr) return rows;
  return {static_cast<char*>(rows.data) + first * rows.row_stride * size_of(type), rows.row_stride,
          rows.column_stride};
}

// The same problem with its target starting at `key`.
ScatterProblem target_from(const ScatterProblem& problem, int64_t key) {
  ScatterProblem part = problem;
  part.self = rows_from(problem.self, key, problem.dtype);
  part.out = rows_from(problem.out, key, problem.dtype);
  return part;
}

}  // namespace

bool scatter_tables(const ScatterProblem& problem, int workers) {
  std::vector<Table> tables(workers);
  return run_tables(problem, tables);
}

int64_t keys_per_slice_table(const ScatterProblem& problem, int workers) {
  const ScatterIndex& index = problem.index;
  const int64_t slice_keys = index.slots * index.inner;
  const int64_t fitting = thresholds::kCpuSliceTableElements / (slice_keys * problem.width);
  return slice_keys * greater<int64_t>(lesser(fitting, index.outer / (4 * int64_t{workers})), 1);
}

bool scatter_slices(const ScatterProblem& problem, int workers) {
  const ScatterIndex& index = problem.index;
  if (problem.in_place && check_index(problem.op, index, 0)) return false;
  const int64_t slices = keys_per_slice_table(problem, workers) / (index.slots * index.inner);
  std::vector<Table> tables(workers);
  std::atomic<bool> in_range{true};
  run_tasks(ceil_div(index.outer, slices), workers, [&](int64_t task, int worker) {
    const int64_t first = task * slices;
    ScatterProblem part = target_from(problem, first * index.slots * index.inner);
    part.src = rows_from(problem.src, first * index.length * index.inner, problem.dtype);
    part.index.outer = lesser(slices, index.outer - first);
    part.index.values.data = static_cast<const char*>(index.values.data) +
                             first * index.outer_stride * (index.values.wide ? 8 : 4);
    if (!run_tables(part, {&tables[worker], 1})) in_range = false;
  });
  return in_range;
}

int64_t keys_per_partition_table(const ScatterProblem& problem) {
  const int shift = Partition::shift_for(problem.index.keys(), thresholds::kCpuPartitionBuckets);
  const auto fitting = static_cast<uint64_t>(thresholds::kCpuRangeTableElements / problem.width);
  return lesser(int64_t{1} << shift, static_cast<int64_t>(std::bit_floor(fitting | 1)));
}

bool scatter_partitioned(const ScatterProblem& problem, int workers) {
  const int64_t table_keys = keys_per_partition_table(problem);
  Partition partition(problem.index, bit_width(table_keys) - 1, workers);
  if (!partition.is_valid()) return false;

  const int64_t updates = problem.index.updates();
  const Buffer<int32_t> slots(updates);
  const Buffer<char> values(updates * problem.width * size_of(problem.dtype));
  const Rows copies{values.data(), problem.width, 1};
  visit_bits(problem.dtype, [&]<typename T>(T) {
    partition.distribute([table_keys, copies, slots = slots.data(), src = problem.src](
                             int64_t place, int64_t key, int64_t update) {
      slots[place] = static_cast<int32_t>(key & (table_keys - 1));
      copy_row<T>(src, update, copies, place, copies.row_stride);
    });
  });

  std::vector<Table> tables(workers);
  run_tasks(partition.buckets(), workers, [&](int64_t bucket, int worker) {
    const Range keys = partition.keys_of(bucket);
    const Range places = partition.places_of(bucket);
    if (places.size() == 0) {
      keep_rows(problem, keys);
      return;
    }
    ScatterProblem part = target_from(problem, keys.begin);
    part.src = rows_from(copies, places.begin, problem.dtype);
    part.index = {
        .values = {&slots[places.begin], false}, .length = places.size(), .slots = keys.size()};
    run_tables(part, {&tables[worker], 1});
  });
  return true;
}

}  // namespace torchops::cpu
