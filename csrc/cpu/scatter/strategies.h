// The parts of the CPU scatter strategies. One that returns false met a bad index, and
// has not written to an in-place target.
#pragma once

#include <span>

#include "core/problem/scatter.h"
#include "cpu/common/workers.h"

namespace torchops::cpu {

struct ScatterPlan;

// Each thread has an accumulator for every element of the target.
bool scatter_table(const ScatterProblem& problem, int workers);
// Each thread takes whole slices of the index's outer dim through one table.
bool scatter_slices(const ScatterProblem& problem, int workers);
// Updates are copied into ranges of keys, and each range goes through one table.
bool scatter_partition(const ScatterProblem& problem, int workers);
// The keys that occur are numbered, and a table holds only those.
bool scatter_hashed(const ScatterProblem& problem, int workers);
// A counting sort by key, or the problem's own groups, then one pass over each group.
bool scatter_grouped(const ScatterProblem& problem, const ScatterPlan& plan);
// The same after a sort whose cost follows the updates alone.
bool scatter_sorted(const ScatterProblem& problem, const ScatterPlan& plan);

// A table for one range of keys fits the second-level cache.
inline constexpr int64_t kCpuRangeTableElements = 1 << 14;

// The keys that one table of scatter_slices or scatter_partition holds.
int64_t keys_per_slice_table(const ScatterProblem& problem, int workers);
int64_t keys_per_partition_table(const ScatterProblem& problem, int workers);
// The bytes that scatter_partition and scatter_hashed copy an update into.
int64_t range_record_bytes(const ScatterProblem& problem);
// The updates that one table of scatter_hashed takes on average, and the most scratch that so many
// need beside that table.
int64_t updates_per_hashed_range(const ScatterProblem& problem, int workers);
int64_t hashed_bytes(const ScatterProblem& problem, int64_t updates);

// `count` groups. Group g belongs to keys[g], or without `keys` to the key g.
struct GroupList {
  Groups groups;
  int64_t count = 0;
  const int64_t* keys = nullptr;

  TORCHOPS_INLINE int64_t key(int64_t group) const { return keys != nullptr ? keys[group] : group; }
  TORCHOPS_INLINE Range places(int64_t group) const {
    return {groups.offsets[group], groups.offsets[group + 1]};
  }
  TORCHOPS_INLINE int64_t update(int64_t place) const {
    return groups.order ? groups.order[place] : place;
  }
};

// Fills the arrays of group_updates().
bool group_by_counting(const ScatterIndex& index, int workers, void* offsets, void* order);

// Lists only the keys that have updates. The arrays have room for one group per update.
bool group_by_sorting(const ScatterIndex& index, int workers, int64_t* offsets, int64_t* order,
                      int64_t* keys, int64_t& group_count);

// Calls body(groups) on ranges of about equal cost that cover the list.
void for_group_ranges(const GroupList& list, int workers, const std::function<void(Range)>& body);

// Writes the results of keys without updates.
void keep_rows(const ScatterProblem& problem, Range keys);
// The same for all keys, ahead of a strategy that visits only those with updates.
void keep_all_rows(const ScatterProblem& problem);

// Write the results of the listed groups.
void reduce_groups(const ScatterProblem& problem, const GroupList& list, int workers,
                   bool always_exact);
void multiply_groups(const ScatterProblem& problem, const GroupList& list, int workers);

}  // namespace torchops::cpu
