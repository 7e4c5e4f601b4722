// Picks a CPU strategy for a scatter, and runs it.
#include "cpu/scatter/scatter.h"

#include <algorithm>
#include <array>

#include "core/problem/thresholds.h"
#include "cpu/scatter/reducers.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"
#include "cuda/scatter/plan.h"

namespace torchops::cpu {
namespace {

using enum ScatterStrategy;

constexpr std::array<std::string_view, 7> kNames = {"tables",  "slices", "partitioned", "hashed",
                                                    "grouped", "sorted", "exact"};

bool can_run(ScatterStrategy strategy, const ScatterProblem& problem) {
  if (strategy == Grouped || strategy == Exact) return true;
  if (problem.groups.offsets) return false;
  if (strategy == Hashed && problem.index.updates() > INT32_MAX) return false;
  return strategy == Sorted || !(has_positions(problem.reduce) || needs_product_tree(problem));
}

// How many threads repay a table of their own.
int64_t useful_tables(const ScatterIndex& index) {
  return greater<int64_t>(index.updates() / index.keys() / thresholds::kCpuTableMinUpdatesPerKey,
                          1);
}

ScatterStrategy choose(const ScatterProblem& problem, int threads) {
  const ScatterIndex& index = problem.index;
  if (problem.groups.offsets) return Grouped;
  const bool is_narrow = can_run(Tables, problem) && problem.width <= thresholds::kCpuTableMaxWidth;
  const bool is_tiny =
      is_narrow && index.keys() * problem.width <= thresholds::kCpuTinyTableElements;
  if (!is_tiny && index.keys() / thresholds::kCpuDenseMaxKeysPerUpdate > index.updates()) {
    return is_narrow && can_run(Hashed, problem) ? Hashed : Sorted;
  }
  if (!is_narrow) return Grouped;
  const int64_t slice_elements = index.slots * index.inner * problem.width;
  if (slice_elements > thresholds::kCpuTableMaxElements) return Partitioned;
  const bool fits = index.outer * slice_elements <= thresholds::kCpuTableMaxElements;
  const bool leaves_threads_idle = useful_tables(index) * thresholds::kCpuPartitionCost <= threads;
  if (index.outer == 1 && leaves_threads_idle &&
      lesser(slice_elements, index.updates()) > thresholds::kCpuRangeTableElements) {
    return Partitioned;
  }
  if (index.outer == 1 || (fits && index.outer < threads && index.outer < useful_tables(index))) {
    return Tables;
  }
  return Slices;
}

int64_t table_bytes(const ScatterProblem& problem, int64_t keys) {
  return visit_reducer(problem, [&]<typename Reducer>(Reducer reducer) -> int64_t {
    const int64_t words = LanesOf<Reducer>::words_for(keys * problem.width);
    return words * sizeof(typename LanesOf<Reducer>::Word) +
           (reducer.needs_count() ? keys * sizeof(int64_t) : 0);
  });
}

int64_t scratch_bytes(ScatterStrategy strategy, const ScatterProblem& problem, int threads) {
  const int64_t updates = problem.index.updates();
  switch (strategy) {
    case Tables:
      return threads * table_bytes(problem, problem.index.keys());
    case Slices:
      return threads * table_bytes(problem, keys_per_slice_table(problem, threads));
    case Partitioned:
      return threads * table_bytes(problem, keys_per_partition_table(problem, threads)) +
             updates * range_record_bytes(problem);
    case Hashed: {
      const int64_t each = updates_per_hashed_range(problem, threads);
      return threads * (table_bytes(problem, each) + hashed_bytes(problem, each)) +
             (each < updates ? updates * range_record_bytes(problem) : 0);
    }
    case Sorted:
      return (5 * updates + 1) * 8;
    default:
      if (problem.groups.offsets) return 0;
      return (3 * updates + problem.index.keys() + 1) * (needs_wide_groups(problem.index) ? 8 : 4);
  }
}

void finish_groups(const ScatterProblem& problem, const ScatterPlan& plan, const GroupList& list) {
  if (needs_product_tree(problem)) {
    multiply_groups(problem, list, plan.threads);
  } else {
    reduce_groups(problem, list, plan.threads, plan.strategy == Exact);
  }
}

bool scatter_grouped(const ScatterProblem& problem, const ScatterPlan& plan) {
  const ScatterIndex& index = problem.index;
  if (problem.groups.offsets) {
    finish_groups(problem, plan, {problem.groups, index.keys()});
    return true;
  }
  const bool wide = needs_wide_groups(index);
  const Buffer<char> offsets((index.keys() + 1) * (wide ? 8 : 4));
  const Buffer<char> order(index.updates() * (wide ? 8 : 4));
  if (!group_by_counting(index, plan.grouping_threads, offsets.data(), order.data())) return false;
  finish_groups(problem, plan, {{{offsets.data(), wide}, {order.data(), wide}}, index.keys()});
  return true;
}

bool scatter_sorted(const ScatterProblem& problem, const ScatterPlan& plan) {
  const int64_t updates = problem.index.updates();
  const Buffer<int64_t> arrays(3 * updates + 1);
  int64_t* order = arrays.data();
  int64_t* keys = order + updates;
  int64_t* offsets = keys + updates;
  GroupList list{{{offsets, true}, {order, true}}, 0, keys};
  if (!group_by_sorting(problem.index, plan.grouping_threads, offsets, order, keys, list.count)) {
    return false;
  }
  keep_all_rows(problem);
  finish_groups(problem, plan, list);
  return true;
}

bool run(const ScatterProblem& problem, const ScatterPlan& plan) {
  switch (plan.strategy) {
    case Tables:
      return scatter_tables(problem, plan.threads);
    case Slices:
      return scatter_slices(problem, plan.threads);
    case Partitioned:
      return scatter_partitioned(problem, plan.threads);
    case Hashed:
      return scatter_hashed(problem, plan.threads);
    case Sorted:
      return scatter_sorted(problem, plan);
    default:
      return scatter_grouped(problem, plan);
  }
}

}  // namespace

void keep_rows(const ScatterProblem& problem, Range keys) {
  const int64_t width = problem.width;
  if (problem.positions != nullptr) {
    std::fill_n(problem.positions + keys.begin * width, keys.size() * width, problem.index.length);
  }
  if (problem.self.data == problem.out.data) return;
  visit_storage(problem.dtype, [&]<typename T>(T) {
    if (!is_one_run(problem.self, width) || !is_one_run(problem.out, width)) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        copy_row<T>(problem.self, key, problem.out, key, width);
      }
    } else if (problem.self.data == nullptr) {
      std::fill_n(problem.out.at<T>(keys.begin, 0), keys.size() * width, T{});
    } else {
      std::copy_n(problem.self.at<T>(keys.begin, 0), keys.size() * width,
                  problem.out.at<T>(keys.begin, 0));
    }
  });
}

void keep_all_rows(const ScatterProblem& problem) {
  if (problem.self.data == problem.out.data && problem.positions == nullptr) return;
  parallel_for(problem.index.keys(),
               ceil_div(thresholds::kCpuScatterElementsPerThread, problem.width),
               [&](int64_t begin, int64_t end) { keep_rows(problem, {begin, end}); });
}

ScatterPlan plan_scatter(const ScatterProblem& problem, int threads, std::string_view forced) {
  const ScatterIndex& index = problem.index;
  const auto* const named = std::ranges::find(kNames, forced);
  auto strategy = static_cast<ScatterStrategy>(named - kNames.begin());
  int grouping_threads = threads;
  if (named == kNames.end() || !can_run(strategy, problem)) {
    const int available = threads;
    threads = workers_for((index.updates() + index.keys()) * problem.width, available);
    strategy = choose(problem, threads);
    if (strategy == Tables)
      threads = static_cast<int>(lesser<int64_t>(threads, useful_tables(index)));
    // These two visit only the keys that have updates.
    if (strategy == Hashed) threads = workers_for(index.updates() * (problem.width + 1), available);
    if (strategy == Sorted)
      threads =
          workers_for(index.updates() * (problem.width + thresholds::kCpuGroupingWork), available);
    const int64_t counted_keys = strategy == Sorted ? 0 : index.keys();
    grouping_threads = lesser(
        threads,
        workers_for(index.updates() * thresholds::kCpuGroupingWork + counted_keys, available));
  }
  const std::string_view name = kNames[static_cast<size_t>(strategy)];
  return {
      {name, 0, scratch_bytes(strategy, problem, threads)}, strategy, threads, grouping_threads};
}

std::optional<IndexFault> scatter(const ScatterProblem& problem, const ScatterPlan& plan) {
  if (!problem.in_place && is_one_run(problem.out, problem.width)) {
    prefer_huge_pages(problem.out.data,
                      problem.index.keys() * problem.width * size_of(problem.dtype));
  }
  return run(problem, plan) ? std::nullopt : check_index(problem.op, problem.index, 0);
}

}  // namespace torchops::cpu
