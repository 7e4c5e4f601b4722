// What the strategies that go through tables share.
#pragma once

#include <span>
#include <vector>

#include "core/problem/scatter.h"
#include "cpu/common/workers.h"

namespace torchops::cpu {

// One worker's memory, which it keeps from one range of keys to the next.
struct Table {
  int64_t capacity = 0;  // in keys
  Buffer<char> words;
  Buffer<int64_t> counts;
  std::vector<int64_t> unproved;
};

// Runs the whole problem, with one worker for each table. False after a bad index.
bool run_tables(const ScatterProblem& problem, std::span<Table> tables);

// Writes the exact floating-point sums or means of some elements, numbered as in a contiguous
// target and ascending. The index is valid. `counts` has the updates of each key, if the rule needs
// them.
void redo_in_pools(const ScatterProblem& problem, std::span<const int64_t> elements,
                   const int64_t* counts, int workers);

// Copies the updates into ranges of 2^shift <= 2^31 keys, and calls body(part, first key, worker)
// for each range, as a scatter of its own that may have no updates. False after a bad index.
bool for_key_ranges(const ScatterProblem& problem, int shift, int workers,
                    const std::function<void(const ScatterProblem&, int64_t, int)>& body);

}  // namespace torchops::cpu
