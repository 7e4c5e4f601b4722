#include "cuda/scatter/plan.h"

#include <algorithm>

#include "core/problem/thresholds.h"
#include "cuda/scatter/strategies.h"

namespace torchops {
namespace {

using namespace thresholds;

std::optional<ScatterPlan> plan_forced(const ScatterProblem& problem, DeviceLimits limits,
                                       std::string_view name) {
  if (name == "table") return plan_table(problem, limits);
  if (name == "owned") return plan_owned(problem, limits);
  if (name == "partition") return plan_partition(problem, limits);
  if (name == "slabs") return plan_slabs(problem, limits);
  if (name == "atomic") return plan_atomic(problem, limits);
  if (name == "counted") return plan_counted(problem, limits);
  if (name == "binned") return plan_binned(problem, limits);
  if (name == "sorted") return plan_sorted(problem, limits);
  return std::nullopt;
}

int64_t elements_of(const ScatterProblem& problem) {
  return problem.index.updates() * problem.width;
}

int64_t outputs_of(const ScatterProblem& problem) { return problem.index.keys() * problem.width; }

bool one_launch_pays(const ScatterProblem& problem, const OwnedPlan& plan, bool has_atomic,
                     DeviceLimits limits) {
  if (has_atomic && (problem.in_place || outputs_of(problem) > kOwnedMaxIntegerOutputs))
    return false;
  const bool is_narrow = problem.width > 1 && plan.column_tiles == 1;
  return plan.scans_all &&
         plan.key_tiles * plan.column_tiles <= kOwnedMaxWaves * limits.multiprocessors &&
         elements_of(problem) <= kOwnedMaxElements &&
         (!(is_narrow || has_atomic) || problem.index.updates() <= kOwnedMaxContestedUpdates);
}

int64_t bytes_of_one_replica(const TablePlan& plan) { return plan.shared_bytes / plan.replicas; }

bool atomics_pay(const ScatterProblem& problem, const TablePlan* table) {
  const int64_t elements = elements_of(problem);
  if (table != nullptr) {
    return elements < std::clamp(kAtomicMaxElementsPerTableByte * bytes_of_one_replica(*table),
                                 problem.in_place ? kAtomicElementsOfOneLaunch : 0,
                                 kAtomicMaxElementsOfFewSlots);
  }
  const ScatterIndex& index = problem.index;
  if (elements < kAtomicMaxElements) return true;
  if (problem.width > kAtomicMaxNarrowWidth)
    return index.updates() * kAtomicMinWideKeysPerUpdate < index.keys();
  return index.updates() <
         index.keys() * (problem.width == 1 ? kAtomicMaxScalarsPerKey : kAtomicMaxNarrowRowsPerKey);
}

bool table_pays(const ScatterProblem& problem, const TablePlan& plan, bool can_own_rows) {
  return elements_of(problem) >= kTableMinElementsPerByte * bytes_of_one_replica(plan) &&
         (!can_own_rows || problem.index.length * problem.index.inner > kTableMinRowUpdates);
}

bool owning_rows_pays(const ScatterProblem& problem, const OwnedPlan& plan) {
  const ScatterIndex& index = problem.index;
  return !plan.scans_all && problem.width == 1 && index.outer >= kOwnedMinRows &&
         index.slots * index.inner <= kOwnedMaxTilesPerRow * plan.tile_keys &&
         index.keys() <= kOwnedMaxKeysPerUpdate * index.updates();
}

bool partitioning_pays(const ScatterProblem& problem) {
  const int64_t row_bytes = problem.width * (size_of(problem.dtype) + int64_t{sizeof(uint16_t)});
  const int64_t elements = elements_of(problem);
  const int64_t table_bytes = outputs_of(problem) * cell_bytes(problem);
  return row_bytes <= kPartitionMaxRowBytes &&
         (problem.width == 1 || elements <= kPartitionMaxSparseElements ||
          elements >= kPartitionMinElementsPerOutput * outputs_of(problem)) &&
         table_bytes / elements <= (problem.in_place ? kPartitionMaxBytesPerElementInPlace
                                                     : kPartitionMaxBytesPerElement);
}

bool slabs_pay(const ScatterProblem& problem, const SlabPlan& plan) {
  const ScatterIndex& index = problem.index;
  return plan.rows * index.length * index.inner * problem.width >= kSlabMinElements &&
         index.updates() >= index.keys();
}

}  // namespace

ScatterPlan plan_by_grouping(const ScatterProblem& problem, DeviceLimits limits,
                             std::string_view forced) {
  if (forced == "counted" || forced == "binned" || forced == "sorted") {
    if (const auto plan = plan_forced(problem, limits, forced)) return *plan;
  }
  const ScatterIndex& index = problem.index;
  if (index.updates() <= kCountedMaxUpdates) {
    if (const auto plan = plan_counted(problem, limits)) return *plan;
  }
  if (index.keys() <= kBinnedMaxKeysPerUpdate * index.updates()) {
    if (const auto plan = plan_binned(problem, limits)) return *plan;
  }
  return plan_sorted(problem, limits);
}

ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced) {
  if (problem.groups.offsets) return plan_grouped(problem, limits);
  if (const auto plan = plan_forced(problem, limits, forced)) return *plan;

  const auto owned = plan_owned(problem, limits);
  const auto* owning = owned ? &std::get<OwnedPlan>(owned->strategy) : nullptr;
  const auto atomic = plan_atomic(problem, limits);
  if (owned && one_launch_pays(problem, *owning, atomic.has_value(), limits)) return *owned;
  const auto table = plan_table(problem, limits);
  const auto* tabling = table ? &std::get<TablePlan>(table->strategy) : nullptr;
  if (atomic && atomics_pay(problem, tabling)) return *atomic;
  const bool owns_rows = owned && owning_rows_pays(problem, *owning);
  if (table && table_pays(problem, *tabling, owns_rows)) return *table;
  if (owns_rows) return *owned;
  if (problem.index.updates() <=
      (problem.width == 1 ? kCountedFirstScalars : kCountedFirstUpdates)) {
    if (const auto plan = plan_counted(problem, limits)) return *plan;
  }
  if (partitioning_pays(problem)) {
    if (const auto plan = plan_partition(problem, limits)) return *plan;
    const auto slabs = plan_slabs(problem, limits);
    if (slabs && slabs_pay(problem, std::get<SlabPlan>(slabs->strategy))) return *slabs;
  }
  return plan_by_grouping(problem, limits, {});
}

}  // namespace torchops
