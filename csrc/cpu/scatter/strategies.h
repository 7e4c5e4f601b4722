// The parts that cpu/scatter/scatter.cpp puts together. One that returns false met a bad index, and
// has not written to an in-place target.
#pragma once

#include <span>

#include "core/problem/scatter.h"
#include "cpu/common/workers.h"

namespace torchops::cpu {

bool scatter_tables(const ScatterProblem& problem, int workers);
bool scatter_slices(const ScatterProblem& problem, int workers);
bool scatter_partitioned(const ScatterProblem& problem, int workers);
bool scatter_hashed(const ScatterProblem& problem, int workers);

// The keys that one table of Slices or Partitioned holds.
int64_t keys_per_slice_table(const ScatterProblem& problem, int workers);
int64_t keys_per_partition_table(const ScatterProblem& problem, int workers);
// The bytes that Partitioned and Hashed copy an update into.
int64_t range_record_bytes(const ScatterProblem& problem);
// The updates that one table of Hashed takes on average, and the most scratch that so many need
// beside that table.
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

// Writes the exact floating-point sums or means of some elements of one key, numbered as in a
// contiguous target and ascending. Consumes `elements`. Call it inside parallel_for.
void redo_group(const ScatterProblem& problem, const GroupList& list, int64_t key, Range places,
                std::span<int64_t> elements, int workers, bool only_fixed_point);

}  // namespace torchops::cpu
