// The table of CPU scatter strategies, and their planners.
#include <array>
#include <stdexcept>

#include "core/problem/scatter_needs.h"
#include "core/problem/thresholds.h"
#include "cpu/scatter/reducers.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/scatter.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {
namespace {

using thresholds::kCpuGroupingWork;

// Cutoffs. No measurement is recorded for them.

// With more keys per update than this, visiting every key costs more than hashing or sorting.
constexpr int64_t kCpuDenseMaxKeysPerUpdate = 8;
// A table this small costs less than setting up a hash table, however few the updates.
constexpr int64_t kCpuTinyTableElements = 512;
// A wider row repays its share of a grouping, and fills whole cache lines when gathered.
constexpr int64_t kCpuTableMaxWidth = 15;
// A larger table misses the processor's nearer caches at every update.
constexpr int64_t kCpuTableMaxElements = 1 << 18;
// A thread clears and merges its own table; fewer updates do not repay that.
constexpr int64_t kCpuTableMinUpdatesPerKey = 2;
// An update that is first copied into its range costs this many times as much.
constexpr int64_t kCpuPartitionCost = 3;

// A table reads src row by row, and has one accumulator for each output.
constexpr ScatterNeeds kServedByTables = needs::kIndex | needs::kSumsAndExtremes | needs::kSet;

// What a planner is asked.
struct Request {
  const ScatterProblem& problem;
  int available;  // threads
  When when;

  bool is_forced() const { return when == When::Possible; }

  // A forced strategy gets every thread, so that small tests reach its merges.
  int threads_for(int64_t work) const {
    return is_forced() ? available : workers_for(work, available);
  }

  // For a strategy that visits every key.
  int dense_threads() const {
    return threads_for((problem.index.updates() + problem.index.keys()) * problem.width);
  }
};

using MaybePlan = std::optional<ScatterPlan>;

ScatterPlan plan_with(int threads, int64_t scratch_bytes) {
  return {.summary = {{}, 0, scratch_bytes}, .threads = threads};
}

bool is_narrow(const ScatterProblem& problem) {
  return problem.width <= kCpuTableMaxWidth && can_serve(kServedByTables, problem);
}

// Whether to visit only the keys that have updates.
bool is_sparse(const ScatterProblem& problem) {
  const ScatterIndex& index = problem.index;
  const bool is_tiny = is_narrow(problem) && index.keys() * problem.width <= kCpuTinyTableElements;
  return !is_tiny && index.keys() / kCpuDenseMaxKeysPerUpdate > index.updates();
}

// How many threads repay a table of their own.
int64_t useful_tables(const ScatterIndex& index) {
  return greater<int64_t>(index.updates() / index.keys() / kCpuTableMinUpdatesPerKey, 1);
}

int64_t table_bytes(const ScatterProblem& problem, int64_t keys) {
  return visit_reducer(problem, [&]<typename Reducer>(Reducer reducer) -> int64_t {
    const int64_t words = LanesOf<Reducer>::words_for(keys * problem.width);
    return words * sizeof(typename LanesOf<Reducer>::Word) +
           (reducer.needs_count() ? keys * sizeof(int64_t) : 0);
  });
}

MaybePlan plan_hashed(const Request& request) {
  const ScatterProblem& problem = request.problem;
  const int64_t updates = problem.index.updates();
  const bool pays = is_narrow(problem) && is_sparse(problem);
  if (updates > INT32_MAX || !(pays || request.is_forced())) return std::nullopt;
  const int threads = request.threads_for(updates * (problem.width + 1));
  const int64_t each = updates_per_hashed_range(problem, threads);
  return plan_with(threads, threads * (table_bytes(problem, each) + hashed_bytes(problem, each)) +
                                (each < updates ? updates * range_record_bytes(problem) : 0));
}

MaybePlan plan_sorted(const Request& request) {
  const ScatterProblem& problem = request.problem;
  if (!is_sparse(problem) && !request.is_forced()) return std::nullopt;
  const int64_t updates = problem.index.updates();
  ScatterPlan plan = plan_with(request.threads_for(updates * (problem.width + kCpuGroupingWork)),
                               (5 * updates + 1) * 8);
  plan.grouping_threads = lesser(plan.threads, request.threads_for(updates * kCpuGroupingWork));
  return plan;
}

MaybePlan plan_partition(const Request& request) {
  const ScatterProblem& problem = request.problem;
  const ScatterIndex& index = problem.index;
  const int threads = request.dense_threads();
  const int64_t slice_elements = index.slots * index.inner * problem.width;
  const bool tables_leave_threads_idle =
      index.outer == 1 && useful_tables(index) * kCpuPartitionCost <= threads &&
      lesser(slice_elements, index.updates()) > kCpuRangeTableElements;
  const bool pays =
      is_narrow(problem) && (slice_elements > kCpuTableMaxElements || tables_leave_threads_idle);
  if (!pays && !request.is_forced()) return std::nullopt;
  return plan_with(threads,
                   threads * table_bytes(problem, keys_per_partition_table(problem, threads)) +
                       index.updates() * range_record_bytes(problem));
}

MaybePlan plan_table(const Request& request) {
  const ScatterProblem& problem = request.problem;
  const ScatterIndex& index = problem.index;
  int threads = request.dense_threads();
  if (!request.is_forced()) {
    const int64_t tables = lesser<int64_t>(threads, useful_tables(index));
    const bool beats_slices =
        index.outer == 1 ||
        (index.keys() * problem.width <= kCpuTableMaxElements && index.outer < tables);
    if (!is_narrow(problem) || !beats_slices) return std::nullopt;
    threads = static_cast<int>(tables);
  }
  return plan_with(threads, threads * table_bytes(problem, index.keys()));
}

MaybePlan plan_slices(const Request& request) {
  const ScatterProblem& problem = request.problem;
  if (!is_narrow(problem) && !request.is_forced()) return std::nullopt;
  const int threads = request.dense_threads();
  return plan_with(threads, threads * table_bytes(problem, keys_per_slice_table(problem, threads)));
}

MaybePlan plan_grouped(const Request& request) {
  const ScatterIndex& index = request.problem.index;
  const int64_t words = request.problem.groups.offsets ? 0 : 3 * index.updates() + index.keys() + 1;
  ScatterPlan plan = plan_with(request.dense_threads(), words * (needs_wide_groups(index) ? 8 : 4));
  plan.grouping_threads =
      lesser(plan.threads, request.threads_for(index.updates() * kCpuGroupingWork + index.keys()));
  return plan;
}

// Never the fastest: it is what tests compare the others with.
MaybePlan plan_exact(const Request& request) {
  MaybePlan plan = request.is_forced() ? plan_grouped(request) : std::nullopt;
  if (plan) plan->always_exact = true;
  return plan;
}

template <auto kScatter>
bool with_threads(const ScatterProblem& problem, const ScatterPlan& plan) {
  return kScatter(problem, plan.threads);
}

struct Strategy {
  std::string_view name;
  ScatterNeeds serves;
  MaybePlan (*plan)(const Request&);
  decltype(ScatterPlan::run) run;
};

// A call takes the first strategy that serves it and expects to be fastest, as "grouped" always
// does. "partitioned" and "tables" are the released names of the CPU's partition and table.
constexpr std::array kStrategies{
    Strategy{"hashed", kServedByTables, plan_hashed, with_threads<scatter_hashed>},
    Strategy{"sorted", needs::kAll & ~needs::kGroups, plan_sorted, scatter_sorted},
    Strategy{"partitioned", kServedByTables, plan_partition, with_threads<scatter_partition>},
    Strategy{"tables", kServedByTables, plan_table, with_threads<scatter_table>},
    Strategy{"slices", kServedByTables, plan_slices, with_threads<scatter_slices>},
    Strategy{"grouped", needs::kAll, plan_grouped, scatter_grouped},
    Strategy{"exact", needs::kAll, plan_exact, scatter_grouped},
};

}  // namespace

ScatterPlan plan_scatter(const ScatterProblem& problem, int threads, std::string_view forced) {
  for (const When when : {When::Possible, When::Fastest}) {
    for (const Strategy& strategy : kStrategies) {
      if (when == When::Possible && strategy.name != forced) continue;
      if (!can_serve(strategy.serves, problem)) continue;
      if (MaybePlan plan = strategy.plan({problem, threads, when})) {
        plan->summary.strategy = strategy.name;
        plan->run = strategy.run;
        return *plan;
      }
    }
  }
  throw std::logic_error("torchops: no CPU strategy serves this scatter");
}

StrategyList scatter_strategies() {
  StrategyList list;
  list.reserve(kStrategies.size());
  for (const Strategy& strategy : kStrategies) list.push_back({strategy.name, strategy.serves});
  return list;
}

}  // namespace torchops::cpu
