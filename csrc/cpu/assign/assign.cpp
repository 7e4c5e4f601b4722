#include "cpu/assign/assign.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/common/workers.h"

namespace torchops::cpu {
namespace {

constexpr std::string_view kName = "assign_in_order";

// From a cache line up, adjacent columns are copied as a whole. A row that wide with other strides
// repays grouping, which copies each key's last row alone.
constexpr int64_t kWideBytes = 64;
// Handing updates to the owners of pages takes two parallel regions, which so many repay. Handing
// on a narrow row costs more than writing it, so that needs several times the threads.
constexpr int64_t kMinHandedUpdates = 1 << 13, kMinHandedBytes = 1 << 19;
constexpr int kWideHandingGain = 2, kNarrowHandingGain = 4;
// So many are handed on at a time, which bounds the lists.
constexpr int64_t kHandedChunk = 1 << 17;
// The places of so many updates are found at a time.
constexpr int64_t kBlock = 512;

// Calls visit(update, value) with the index's value for each of the updates.
template <typename Visitor>
TORCHOPS_INLINE void for_each_value(const AssignIndex& index, Range updates, Visitor visit) {
  const auto read = [&](const auto* values) {
    index.offset_of_update.for_each(
        updates.begin, updates.end,
        [&](int64_t update, int64_t offset) { visit(update, values[offset]); });
  };
  if (index.values.wide) return read(static_cast<const int64_t*>(index.values.data));
  read(static_cast<const int32_t*>(index.values.data));
}

// `updates.end` if there is none.
int64_t first_bad_update(const AssignProblem& problem, Range updates) {
  int64_t first = updates.end;
  for (int k = 0; k < problem.index_count; ++k) {
    const int64_t lowest = problem.lowest_value(problem.indices[k]);
    const int64_t limit = problem.indices[k].slots;
    for_each_value(problem.indices[k], updates, [&](int64_t update, int64_t value) {
      if (value < lowest || value >= limit) [[unlikely]] {
        first = lesser(first, update);
      }
    });
  }
  return first;
}

// In bytes, for the first column.
struct Places {
  int64_t target[kBlock], source[kBlock];
  int64_t count;
};

TORCHOPS_VECTORIZED void locate(const AssignProblem& problem, Range block, Places& places) {
  const auto fill = [block](const StridedMap& map, int64_t* offsets) {
    map.for_each(block.begin, block.end,
                 [=](int64_t update, int64_t offset) { offsets[update - block.begin] = offset; });
  };
  places.count = block.size();
  fill(problem.target_of_update, places.target);
  fill(problem.source_of_update, places.source);
  for (int k = 0; k < problem.index_count; ++k) {
    const int64_t slots = problem.indices[k].slots;
    const int64_t stride = problem.indices[k].target_stride;
    for_each_value(problem.indices[k], block, [&](int64_t update, int64_t value) {
      places.target[update - block.begin] += (value < 0 ? value + slots : value) * stride;
    });
  }
}

// Calls visit(places) for each block of the updates.
template <typename Visitor>
void for_each_block(const AssignProblem& problem, Range updates, Visitor visit) {
  Places places;
  for (int64_t first = updates.begin; first < updates.end; first += kBlock) {
    locate(problem, {first, lesser(first + kBlock, updates.end)}, places);
    visit(places);
  }
}

// How many columns at a time are adjacent in both the target and the source.
int64_t adjacent_columns(const AssignProblem& problem) {
  if (problem.source == nullptr) return 1;
  const auto run_of = [&](const StridedMap& map) {
    return map.run_length(problem.unit_bytes, problem.columns);
  };
  return std::gcd(problem.inner_columns,
                  std::gcd(run_of(problem.target_of_column), run_of(problem.source_of_column)));
}

// Copies `step` adjacent columns at a time. If kBytes is not 0, it is their size.
template <size_t kBytes>
void write_columns(const AssignProblem& problem, const Places& places, Range columns,
                   int64_t step) {
  const size_t bytes = kBytes != 0 ? kBytes : step * problem.unit_bytes;
  // Without a source, an update's offset is 0, but a column's need not be.
  const char* const source =
      problem.source != nullptr ? problem.source : reinterpret_cast<const char*>(problem.value);
  for (int64_t column = columns.begin; column < columns.end; column += step) {
    const auto number = static_cast<uint32_t>(column);
    char* const to = problem.target + problem.target_of_column(number);
    const char* const from =
        source + (problem.source != nullptr ? problem.source_of_column(number) : 0);
    for (int64_t i = 0, count = places.count; i < count; ++i) {
      std::memcpy(to + places.target[i], from + places.source[i], bytes);
    }
  }
}

void write_rows(const AssignProblem& problem, const Places& places, Range columns) {
  if (const int64_t step = adjacent_columns(problem); step * problem.unit_bytes >= kWideBytes) {
    return write_columns<0>(problem, places, columns, step);
  }
  const auto write = problem.unit_bytes == 1   ? write_columns<1>
                     : problem.unit_bytes == 2 ? write_columns<2>
                     : problem.unit_bytes == 4 ? write_columns<4>
                     : problem.unit_bytes == 8 ? write_columns<8>
                                               : write_columns<AssignProblem::kMaxUnitBytes>;
  write(problem, places, columns, 1);
}

void assign_piece(const AssignProblem& problem, Range updates, Range columns) {
  // Columns that lie far apart are finished one by one, while their part of the target is cached.
  const int64_t step = updates.size() <= kBlock ? columns.size() : problem.inner_columns;
  for (int64_t column = columns.begin; column < columns.end; column += step) {
    for_each_block(problem, updates, [&](const Places& places) {
      write_rows(problem, places, {column, column + step});
    });
  }
}

struct HandedUpdate {
  int64_t target, source;
};

// Updates with one key start on one page, and its owner takes the threads' lists in their order.
void assign_by_page(const AssignProblem& problem, int threads) {
  const auto owner_of = [threads](int64_t target) {
    constexpr int kPageBits = 12;
    const uint32_t hash = static_cast<uint32_t>(target >> kPageBits) * 0x9e3779b9U;
    return uint64_t{hash} * threads >> 32;
  };
  using Lists = std::vector<std::vector<HandedUpdate>>;
  std::vector<Lists> lists_by_worker(threads);
  for (int64_t first = 0; first < problem.updates; first += kHandedChunk) {
    const Range chunk{first, lesser(first + kHandedChunk, problem.updates)};
    run_workers(threads, [&](int worker) {
      const Range share = share_of(chunk, threads, worker);
      Lists& lists = lists_by_worker[worker];
      lists.resize(threads);
      for (std::vector<HandedUpdate>& list : lists) {
        list.clear();
        list.reserve(share.size() * 3 / 2 / threads);
      }
      for_each_block(problem, share, [&](const Places& places) {
        for (int64_t i = 0; i < places.count; ++i) {
          lists[owner_of(places.target[i])].push_back({places.target[i], places.source[i]});
        }
      });
    });
    run_workers(threads, [&](int owner) {
      Places places;
      places.count = 0;
      const auto flush = [&] {
        write_rows(problem, places, {0, problem.columns});
        places.count = 0;
      };
      for (const Lists& lists : lists_by_worker) {
        for (const auto [target, source] : lists[owner]) {
          places.target[places.count] = target;
          places.source[places.count] = source;
          if (++places.count == kBlock) flush();
        }
      }
      flush();
    });
  }
}

}  // namespace

StrategyList assign_strategies() { return {{kName}}; }

std::optional<AssignPlan> plan_assign(const AssignProblem& problem, int64_t slices, int threads,
                                      std::string_view forced) {
  const int64_t column_pieces = problem.columns / problem.inner_columns;
  // Threads that meet on a key then store the same bytes.
  const int64_t update_pieces = problem.order_matters ? slices : problem.updates;
  const int64_t pieces = greater(column_pieces, update_pieces);
  bool by_page = pieces < threads;
  if (forced.empty()) {
    const bool is_wide = problem.inner_columns * problem.unit_bytes >= kWideBytes;
    if (is_wide && adjacent_columns(problem) * problem.unit_bytes < kWideBytes) return std::nullopt;
    const int64_t units = problem.updates * problem.columns;
    threads = workers_for(units, threads);
    by_page =
        pieces * (is_wide ? kWideHandingGain : kNarrowHandingGain) <= threads &&
        (problem.updates >= kMinHandedUpdates || units * problem.unit_bytes >= kMinHandedBytes);
  } else if (forced != kName) {
    return std::nullopt;
  }
  if (by_page) {
    const int64_t bytes =
        lesser(problem.updates, kHandedChunk) * int64_t{sizeof(HandedUpdate)} * 3 / 2;
    return AssignPlan{{kName, 0, bytes}, threads, AssignPlan::Divides::Pages, threads};
  }
  return AssignPlan{.summary = {kName, 0, 0},
                    .threads = static_cast<int>(lesser<int64_t>(threads, pieces)),
                    .divides = column_pieces > update_pieces ? AssignPlan::Divides::Columns
                                                             : AssignPlan::Divides::Updates,
                    .pieces = pieces};
}

std::optional<IndexFault> check_indices(const AssignProblem& problem) {
  const int workers = workers_for(problem.updates, thread_count());
  std::vector<int64_t> firsts(workers);
  run_workers(workers, [&](int worker) {
    const Range share = share_of(problem.updates, workers, worker);
    const int64_t first = first_bad_update(problem, share);
    firsts[worker] = first < share.end ? first : problem.updates;
  });
  const int64_t first = std::ranges::min(firsts);
  if (first == problem.updates) return std::nullopt;
  return problem.fault_of(static_cast<uint32_t>(first));
}

void assign(const AssignProblem& problem, const AssignPlan& plan) {
  if (plan.divides == AssignPlan::Divides::Pages) return assign_by_page(problem, plan.threads);
  run_workers(plan.threads, [&](int worker) {
    const Range share = share_of(plan.pieces, plan.threads, worker);
    Range updates{0, problem.updates};
    Range columns{0, problem.columns};
    Range& divided = plan.divides == AssignPlan::Divides::Columns ? columns : updates;
    const int64_t each = divided.end / plan.pieces;
    divided = {share.begin * each, share.end * each};
    assign_piece(problem, updates, columns);
  });
}

}  // namespace torchops::cpu
