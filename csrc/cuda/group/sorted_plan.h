// Plans sorted.cu.
#pragma once

#include "cuda/segment/plan.h"

namespace torchops {

struct SortLayout {
  bool wide;            // keys and payloads have 64 bits
  int64_t array_bytes;  // each of four arrays: keys and payloads, twice
  int64_t arrays_at, work_at, work_bytes;
};

struct SortedPlan {
  SegmentPlan segments;
  SortLayout sort;
  bool carries_values;  // the payload is the element itself, not the update's number
  bool reduces_runs;    // most results are written without being listed as groups
  int64_t bounds_at;
};

SortLayout plan_sort(const ScatterIndex& index, ScratchLayout& scratch);

// Of making the pairs and sorting them by `bits` bits of their keys, between the layout's arrays.
int sort_launches(const ScatterIndex& index, int bits);

// Whether the sort reads the elements from src, where they already lie as an array of payloads.
bool sorts_from_source(const ScatterProblem& problem, const SortedPlan& plan);

// Whether the offsets of the keys are found in two steps, which pays once the searches for them no
// longer all run at once.
bool finds_offsets_in_two_steps(const ScatterIndex& index, DeviceLimits limits);

// For group_updates: the layout of its scratch, and the size.
SortLayout plan_grouping(const ScatterIndex& index);
int64_t grouping_scratch_bytes(const ScatterIndex& index);

MaybePlanned<SortedPlan> plan_sorted(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const SortedPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
