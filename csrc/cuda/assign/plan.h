// Plans assign.cu. Every strategy is one launch that checks the whole index before it writes; they
// differ in how they find each key's last update.
#pragma once

#include <optional>

#include "core/problem/assign.h"
#include "core/problem/plan.h"
#include "core/problem/strategy.h"

namespace torchops {

namespace geometry {

inline constexpr int kAssignThreads = 1024;

}  // namespace geometry

enum class AssignStrategy : uint8_t {
  Local,     // each block reads the whole index, into a hash table in shared memory
  Checked,   // the order does not matter, so the index is only checked
  BySlot,    // a table has each key's last update, and each key fetches its row
  ByUpdate,  // the same table, but each update looks whether it is the last
  ByHash,    // a hash table, for a target with far more keys than updates
};

struct AssignPlan {
  PlanSummary summary;
  AssignStrategy strategy;
  int blocks;
  // The table comes first, in shared memory for Local and else in the scratch. A hash table is
  // followed by a byte for each update. Both start as zeros.
  uint32_t hash_entries;
  int64_t cleared_bytes;  // a multiple of 16
};

// `forced` names a strategy to use if it can run the problem. Empty if it is another family's.
std::optional<AssignPlan> plan_assign(const AssignProblem& problem, DeviceLimits limits,
                                      std::string_view forced);

StrategyList assign_strategies();

namespace cuda {

struct Context;

void assign(const AssignProblem& problem, const AssignPlan& plan, void* scratch,
            const Context& context);

}  // namespace cuda
}  // namespace torchops
