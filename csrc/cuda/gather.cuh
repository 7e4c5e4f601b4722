// The second half of the grouping strategies: a list of groups in, their results out.
#pragma once

#include "cuda/scatter_job.cuh"

namespace torchops::cuda {

struct Group {
  int64_t key, begin, end;  // its updates are order[begin] ... order[end - 1]
};

// Absent `keys` or `order` stand for 0, 1, 2, ...
struct GroupList {
  IntArray keys, begin, end, order;

  __device__ __forceinline__ Group operator[](int64_t group) const {
    return {keys ? keys[group] : group, begin[group], end[group]};
  }

  // Dense groups from count + 1 offsets.
  static GroupList of_offsets(IntArray offsets, IntArray order) {
    const char* second = static_cast<const char*>(offsets.data) + (offsets.wide ? 8 : 4);
    return {{}, offsets, {second, offsets.wide}, order};
  }
};

// One chunk of a long group.
struct LongTask {
  int64_t group;
  int32_t chunk;
  int32_t first_partial;  // of its group, if that has several chunks
};
static_assert(sizeof(LongTask) == geometry::kLongTaskBytes);

// Starts as zeros.
struct GatherHeader {
  unsigned long long tasks, next_task;
  int32_t fault, partials, redo;
  int32_t placed;  // updates that the counting sort has found room for
};

struct Gather : GatherPlan {
  GroupList list{};
  Divisor by_vectors;
  int64_t round_groups, round_columns;  // how far a thread moves from one round to the next
  int64_t last_place;
  bool fused;
  bool adds_plainly;  // a sum of unweighted rows onto self
  GatherHeader* header;
  int32_t* arrivals;
  LongTask* tasks;
  void* partials;

  Gather(const ScatterJob& job, const GatherPlan& plan, Scratch scratch)
      : GatherPlan(plan),
        by_vectors(job.width / plan.vector),
        round_groups(short_threads() * vector / job.width),
        round_columns(short_threads() * vector % job.width),
        last_place(job.index.updates() - 1),
        fused(job.source_rows || job.weights != nullptr),
        adds_plainly(!fused && !job.rule.needs_count()),
        header(scratch.at<GatherHeader>(0)),
        arrivals(scratch.at<int32_t>(plan.arrivals_at)),
        tasks(scratch.at<LongTask>(plan.tasks_at)),
        partials(scratch.at<void>(plan.partials_at)) {}

  __device__ __forceinline__ int chunks_of(int64_t rows) const {
    if (rows <= chunk_rows) return 1;
    return static_cast<int>(
        lesser<int64_t>(ceil_div(rows, chunk_rows), geometry::kMaxChunksPerGroup));
  }

  // Whoever makes the list calls this once for each group.
  __device__ __forceinline__ void enlist_if_long(int64_t group, int64_t rows) const {
    if (rows <= short_rows) return;
    const int chunks = chunks_of(rows);
    const int first_partial = chunks > 1 ? atomicAdd(&header->partials, chunks) : 0;
    LongTask* slots = tasks + atomicAdd(&header->tasks, chunks);
    for (int chunk = 0; chunk < chunks; ++chunk) slots[chunk] = {group, chunk, first_partial};
  }

  TORCHOPS_INLINE int64_t short_threads() const { return short_blocks * geometry::kGatherThreads; }

  // The first blocks share the long tasks. A thread of the rest takes one item, which is a vector
  // of a group, in each round.
  Grid grid() const { return {dim3(long_blocks + short_blocks), geometry::kGatherThreads}; }
};

// Calls enlist_if_long for every group.
void enlist_long_groups(const ScatterJob& job, const Gather& gather, const Context& context);

// Reduces the groups, whose long ones have been enlisted.
void gather_groups(const ScatterJob& job, const Gather& gather, const Context& context);

// Its parts, in files of their own so that they compile side by side.
void gather_float_sums(const ScatterJob& job, const Gather& gather, const Context& context);
void gather_by_bits(const ScatterJob& job, const Gather& gather, const Context& context);
void gather_products(const ScatterJob& job, const Gather& gather, const Context& context);

}  // namespace torchops::cuda
