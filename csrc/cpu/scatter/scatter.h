// The CPU entry points of the scatter family. Each gives the same bits at any thread count. A bad
// index is returned, the one at the lowest position, before an in-place target is written.
#pragma once

#include <optional>

#include "core/problem/index_fault.h"
#include "core/problem/plan.h"
#include "core/problem/scatter.h"

namespace torchops::cpu {

// Each is forced by its name in lower case, such as "tables".
// The first four take neither Prod, positions nor groups.
enum class ScatterStrategy : uint8_t {
  Tables,       // each thread has an accumulator for every element of the target
  Slices,       // each thread takes whole slices of the index's outer dim through one table
  Partitioned,  // updates are copied into ranges of keys, and each range goes through one table
  Hashed,       // the keys that occur are numbered, and a table holds only those
  Grouped,      // a counting sort by key, or the problem's groups, then one pass over each group
  Sorted,       // the same after a sort whose cost follows the updates alone; not with groups
  Exact,        // Grouped, with floating-point sums in ExactSum from the start
};

struct ScatterPlan {
  PlanSummary summary;  // no launches; the scratch leaves out the exact fallback's
  ScatterStrategy strategy;
  int threads;
  int grouping_threads;  // for the sort of Grouped, Sorted and Exact
};

// Reads only its arguments, and no memory through their pointers. `forced` names a strategy to
// use, with all threads, if it can run the problem. `threads` is thread_count().
ScatterPlan plan_scatter(const ScatterProblem& problem, int threads, std::string_view forced);

// Allocates its own scratch.
[[nodiscard]] std::optional<IndexFault> scatter(const ScatterProblem& problem,
                                                const ScatterPlan& plan);

[[nodiscard]] std::optional<IndexFault> take(const TakeProblem& problem);

// Finds a value outside [lowest, index.slots).
[[nodiscard]] std::optional<IndexFault> check_index(const char* op, const ScatterIndex& index,
                                                    int64_t lowest);

// Finds one of the `count` offsets that decreases or leaves [0, updates].
[[nodiscard]] std::optional<IndexFault> check_offsets(const char* op, IntArray offsets,
                                                      int64_t count, int64_t updates);

// Fills the keys() + 1 offsets and the updates() order of a Groups. Both are int64 if
// needs_wide_groups(index), else int32.
[[nodiscard]] std::optional<IndexFault> group_updates(const char* op, const ScatterIndex& index,
                                                      void* offsets, void* order);

}  // namespace torchops::cpu
