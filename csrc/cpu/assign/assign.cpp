#include "cpu/assign/assign.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/common/workers.h"

namespace torchops::cpu {
namespace {

constexpr std::string_view kName = "assign_in_order";

// A row of a cache line repays grouping, which copies each key's last row alone, on any thread.
constexpr int64_t kMaxRowBytes = 63;
// One thread that writes in order is as fast as about this many that partition the updates first.
constexpr int kPartitioningThreads = 8;
constexpr int64_t kMinPartitionedUpdates = 1 << 20;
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
};

TORCHOPS_VECTORIZED void locate(const AssignProblem& problem, Range block, Places& places) {
  const auto fill = [block](const StridedMap& map, int64_t* offsets) {
    map.for_each(block.begin, block.end,
                 [=](int64_t update, int64_t offset) { offsets[update - block.begin] = offset; });
  };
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

template <int kUnitBytes>
void write_columns(const AssignProblem& problem, const Places& places, int64_t count,
                   Range columns) {
  // Without a source, an update's offset is 0, but a column's need not be.
  const char* const source =
      problem.source != nullptr ? problem.source : reinterpret_cast<const char*>(problem.value);
  for (auto column = static_cast<uint32_t>(columns.begin); column < columns.end; ++column) {
    char* const to = problem.target + problem.target_of_column(column);
    const char* const from =
        source + (problem.source != nullptr ? problem.source_of_column(column) : 0);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + places.target[i], from + places.source[i], kUnitBytes);
    }
  }
}

void assign_piece(const AssignProblem& problem, Range updates, Range columns) {
  const auto write = problem.unit_bytes == 1   ? write_columns<1>
                     : problem.unit_bytes == 2 ? write_columns<2>
                     : problem.unit_bytes == 4 ? write_columns<4>
                     : problem.unit_bytes == 8 ? write_columns<8>
                                               : write_columns<AssignProblem::kMaxUnitBytes>;
  // Columns that lie far apart are finished one by one, while their part of the target is cached.
  const int64_t step = updates.size() <= kBlock ? columns.size() : problem.inner_columns;
  Places places;
  for (int64_t column = columns.begin; column < columns.end; column += step) {
    for (int64_t first = updates.begin; first < updates.end; first += kBlock) {
      const Range block{first, lesser(first + kBlock, updates.end)};
      locate(problem, block, places);
      write(problem, places, block.size(), {column, column + step});
    }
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
  if (forced.empty()) {
    const bool leaves_threads_idle =
        problem.updates >= kMinPartitionedUpdates && pieces * kPartitioningThreads < threads;
    if (problem.inner_columns * problem.unit_bytes > kMaxRowBytes || leaves_threads_idle) {
      return std::nullopt;
    }
    threads = workers_for(problem.updates * problem.columns, threads);
  } else if (forced != kName) {
    return std::nullopt;
  }
  return AssignPlan{.summary = {kName, 0, 0},
                    .threads = static_cast<int>(lesser<int64_t>(threads, pieces)),
                    .divides_columns = column_pieces > update_pieces,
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
  run_workers(plan.threads, [&](int worker) {
    const Range share = share_of(plan.pieces, plan.threads, worker);
    Range updates{0, problem.updates};
    Range columns{0, problem.columns};
    Range& divided = plan.divides_columns ? columns : updates;
    const int64_t each = divided.end / plan.pieces;
    divided = {share.begin * each, share.end * each};
    assign_piece(problem, updates, columns);
  });
}

}  // namespace torchops::cpu
