#include "core/scatter_plan.h"

#include "core/scatter_strategies.h"
#include "core/thresholds.h"

namespace torchops {
namespace {

using namespace thresholds;

std::optional<ScatterPlan> plan_forced(const ScatterProblem& problem, DeviceLimits limits,
                                       std::string_view name) {
  if (name == "table") return plan_table(problem, limits);
  if (name == "owned") return plan_owned(problem, limits);
  if (name == "partition") return plan_partition(problem, limits);
  if (name == "slabs") return plan_slabs(problem, limits);
  if (name == "counted") return plan_counted(problem, limits);
  if (name == "sorted") return plan_sorted(problem, limits);
  return std::nullopt;
}

bool owning_pays(const ScatterProblem& problem, const OwnedPlan& plan, DeviceLimits limits) {
  const ScatterIndex& index = problem.index;
  const int64_t blocks = plan.key_tiles * plan.column_tiles;
  if (plan.scans_all) {
    return blocks <= kOwnedMaxWaves * limits.multiprocessors &&
           index.updates() * problem.width <= kOwnedMaxElements;
  }
  return problem.width == 1 && 2 * index.outer >= limits.multiprocessors &&
         plan.key_tiles <= kOwnedMaxTilesPerRow * index.outer &&
         index.keys() <= kTableMaxKeysPerUpdate * index.updates();
}

bool table_pays(const ScatterProblem& problem, const TablePlan& plan) {
  const int64_t bytes = plan.shared_bytes / plan.replicas;
  return bytes <= kSmallTableBytes ||
         problem.index.updates() * problem.width >= kLargeTableMinElementsPerByte * bytes;
}

bool slabs_pay(const ScatterProblem& problem, const SlabPlan& plan) {
  return plan.rows * problem.index.length * problem.index.inner * problem.width >= kSlabMinElements;
}

bool counting_pays(const ScatterIndex& index) {
  return index.updates() <=
         (index.keys() < kCountedFewKeys ? kCountedMaxUpdatesOfFewKeys : kCountedMaxUpdates);
}

bool partitioning_pays(const ScatterProblem& problem) {
  const int64_t row_bytes = problem.width * (size_of(problem.dtype) + int64_t{sizeof(uint16_t)});
  return row_bytes <= kPartitionMaxRowBytes &&
         problem.index.keys() <= kTableMaxKeysPerUpdate * problem.index.updates();
}

}  // namespace

ScatterPlan plan_by_grouping(const ScatterProblem& problem, DeviceLimits limits) {
  if (counting_pays(problem.index)) {
    if (const auto plan = plan_counted(problem, limits)) return *plan;
  }
  return plan_sorted(problem, limits);
}

ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced) {
  if (problem.groups.offsets) return plan_grouped(problem, limits);
  if (const auto plan = plan_forced(problem, limits, forced)) return *plan;

  const auto owned = plan_owned(problem, limits);
  if (owned && owning_pays(problem, std::get<OwnedPlan>(owned->strategy), limits)) return *owned;
  const auto table = plan_table(problem, limits);
  if (table && table_pays(problem, std::get<TablePlan>(table->strategy))) return *table;
  if (partitioning_pays(problem)) {
    if (const auto plan = plan_partition(problem, limits)) return *plan;
    const auto slabs = plan_slabs(problem, limits);
    if (slabs && slabs_pay(problem, std::get<SlabPlan>(slabs->strategy))) return *slabs;
  }
  if (table) return *table;
  return plan_by_grouping(problem, limits);
}

}  // namespace torchops
