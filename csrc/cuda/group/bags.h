// Reads the offsets of an embedding_bag as groups, and checks its ids on the way.
#pragma once

#include "core/problem/scatter.h"
#include "cuda/common/context.h"
#include "cuda/segment/plan.h"

namespace torchops::cuda {

// All arrays are contiguous, and of one integer type. The last bag runs to the end of the ids.
struct BagsProblem {
  const char* op = "";
  IntArray ids, offsets;
  int64_t id_count = 0, bags = 0;  // both positive
  int64_t rows = 0;                // of the table that the ids name

  void* bounds = nullptr;  // bags + 1 offsets
  void* sizes = nullptr;   // of each bag, and then a 0 if size_count says so
  int64_t size_count = 0;
  void* bag_of_id = nullptr;  // some bag, even after a bad offset
  int32_t* flag = nullptr;    // gets whether an offset or an id is bad
};

// One launch.
void describe_bags(const BagsProblem& problem, const Context& context);

// The same, and then `problem`, whose offsets are bags.bounds, in a launch less than the two take
// apart. It needs no bags.flag. The plan and its scratch are plan_grouped's.
void describe_and_reduce_bags(BagsProblem bags, const ScatterProblem& problem,
                              const SegmentPlan& plan, void* scratch, const Context& context);

}  // namespace torchops::cuda
