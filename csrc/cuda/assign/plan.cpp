#include "cuda/assign/plan.h"

#include <algorithm>
#include <array>

namespace torchops {
namespace {

using enum AssignStrategy;

// In the order of AssignStrategy.
constexpr std::array<StrategyInfo, 5> kStrategies{{{"assign_local"},
                                                   {"assign_checked"},
                                                   {"assign_by_slot"},
                                                   {"assign_by_update"},
                                                   {"assign_by_hash"}}};

// Cutoffs, set on an H100 with `./dev sweep --family everyday`.

// Up to here, every block reading the whole index costs less than scratch and a wait for the grid.
constexpr int64_t kLocalMaxUpdates = 4096;
constexpr int64_t kLocalMaxUnorderedUpdates = 16384;
// Clearing a table of all keys costs less than hashing, up to this many keys in all or per update.
constexpr int64_t kTableAlwaysKeys = 1 << 20;
constexpr int64_t kTableMaxKeysPerUpdate = 16;
// Reading that table in order spares narrow rows a random read, unless most of it is empty.
constexpr int64_t kBySlotMaxColumns = 4;
constexpr int64_t kBySlotMaxKeysPerUpdate = 16;
// The slowest thread's probes set the time, and each one is far longer in global memory.
constexpr int64_t kSharedEntriesPerUpdate = 2;
constexpr int64_t kGlobalEntriesPerUpdate = 3;
// The kernels' own shared variables.
constexpr int64_t kAssignReservedSharedBytes = 64;

int64_t hash_entries(const AssignProblem& problem, AssignStrategy strategy) {
  if (strategy == ByHash) {
    return std::min<int64_t>(kGlobalEntriesPerUpdate * problem.updates, UINT32_MAX);
  }
  return strategy == Local && problem.order_matters ? kSharedEntriesPerUpdate * problem.updates : 0;
}

int64_t cleared_bytes(const AssignProblem& problem, AssignStrategy strategy) {
  if (strategy == BySlot || strategy == ByUpdate) {
    return round_up(problem.keys * int64_t{sizeof(uint32_t)}, 16);
  }
  const int64_t entries = hash_entries(problem, strategy);
  return entries == 0 ? 0 : round_up(entries * int64_t{sizeof(uint64_t)} + problem.updates, 16);
}

bool can_run(const AssignProblem& problem, AssignStrategy strategy, DeviceLimits limits) {
  if (strategy == Checked) return !problem.order_matters;
  return strategy != Local || cleared_bytes(problem, Local) + kAssignReservedSharedBytes <=
                                  limits.shared_bytes_per_block;
}

AssignStrategy fastest(const AssignProblem& problem, DeviceLimits limits) {
  const int64_t updates = problem.updates;
  if (!problem.order_matters) return updates <= kLocalMaxUnorderedUpdates ? Local : Checked;
  if (updates <= kLocalMaxUpdates && can_run(problem, Local, limits)) return Local;
  if (problem.keys > std::max(kTableAlwaysKeys, kTableMaxKeysPerUpdate * updates)) return ByHash;
  const bool reads_table_in_order =
      problem.columns <= kBySlotMaxColumns && problem.keys <= kBySlotMaxKeysPerUpdate * updates;
  return reads_table_in_order ? BySlot : ByUpdate;
}

}  // namespace

std::optional<AssignPlan> plan_assign(const AssignProblem& problem, DeviceLimits limits,
                                      std::string_view forced) {
  AssignStrategy strategy = fastest(problem, limits);
  if (!forced.empty()) {
    const auto* named = std::ranges::find(kStrategies, forced, &StrategyInfo::name);
    if (named == kStrategies.end()) return std::nullopt;
    const auto wanted = static_cast<AssignStrategy>(named - kStrategies.begin());
    if (can_run(problem, wanted, limits)) strategy = wanted;
  }
  const int64_t cleared = cleared_bytes(problem, strategy);
  const int64_t threads = std::max(problem.updates * problem.columns, cleared / 16);
  const int64_t blocks =
      std::min<int64_t>(ceil_div(threads, geometry::kAssignThreads), limits.multiprocessors);
  // After the table, each block leaves the first bad update that it met.
  const int64_t scratch = strategy == Local ? 0 : cleared + blocks * int64_t{sizeof(uint32_t)};
  return AssignPlan{.summary = {kStrategies.at(static_cast<size_t>(strategy)).name,
                                problem.in_place ? 1 : 2, scratch},
                    .strategy = strategy,
                    .blocks = static_cast<int>(blocks),
                    .hash_entries = static_cast<uint32_t>(hash_entries(problem, strategy)),
                    .cleared_bytes = cleared};
}

StrategyList assign_strategies() { return list_names(kStrategies); }

}  // namespace torchops
