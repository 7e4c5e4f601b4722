// Plans table.cu.
#pragma once

#include "cuda/scatter/planning.h"

namespace torchops {

struct TablePlan {
  int blocks;
  int replicas;     // copies of the table in each block
  int key_words;    // from one key's cells to the next's
  int plane_words;  // from one word of a cell to its next
  int shared_bytes;
  int64_t totals_at, cleared_bytes;
};

inline int64_t bytes_of_one_replica(const TablePlan& plan) {
  return plan.shared_bytes / plan.replicas;
}

MaybePlanned<TablePlan> plan_table(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const TablePlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
