// The second half of the grouping strategies: a list of groups in, their results out.
#pragma once

#include "cuda/scatter/job.cuh"
#include "cuda/segment/plan.h"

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

// How many places and groups a counting sort has handed out so far.
struct alignas(8) Claimed {
  uint32_t places, groups;
};

// Starts as zeros.
struct SegmentHeader {
  unsigned long long tasks, next_task;
  Claimed claimed;
  int32_t fault, partials, redo;
  int32_t bad_offsets, has_long_groups;  // what a check of the offsets found
};

// Sorted scalars whose runs are still to be listed. Each list has room for a group for each update.
struct Runs {
  const uint32_t* sorted_keys;
  uint32_t *keys, *begin, *end;
};

struct Segments : SegmentPlan {
  GroupList list{};
  Runs runs{};  // if given, `list` refers to its lists
  // Whether to launch while the grouping kernel still runs. That hides the launch, but leaves the
  // reduction only as much L1 cache as that kernel's shared memory left over.
  bool starts_early = false;
  bool claims_groups = false;  // the header has their number, and `groups` is only a bound
  Divisor by_vectors;
  int64_t round_groups, round_lanes;  // how far a thread moves from one round to the next
  int64_t last_place;
  bool fused;         // has source rows or weights
  bool adds_plainly;  // a sum of unweighted rows onto self
  SegmentHeader* header;
  int32_t* arrivals;
  LongTask* tasks;
  void* partials;

  Segments(const ScatterJob& job, const SegmentPlan& plan, Scratch scratch)
      : SegmentPlan(plan),
        by_vectors(plan.vectors),
        round_groups(short_threads() / vectors),
        round_lanes(short_threads() % vectors),
        last_place(job.index.updates() - 1),
        fused(job.source_rows || job.weights != nullptr),
        adds_plainly(!fused && !job.rule.needs_count()),
        header(scratch.at<SegmentHeader>(0)),
        arrivals(scratch.at<int32_t>(plan.arrivals_at)),
        tasks(scratch.at<LongTask>(plan.tasks_at)),
        partials(scratch.at<void>(plan.partials_at)) {}

  __device__ __forceinline__ int chunks_of(int64_t rows) const {
    if (rows <= chunk_rows) return 1;
    return static_cast<int>(
        lesser<int64_t>(ceil_div(rows, chunk_rows), geometry::kMaxChunksPerGroup));
  }

  // Zeroes the header and the arrival counters behind it, in place of a memset. The kernel needs a
  // barrier between this and enlist_if_long.
  __device__ __forceinline__ void clear_header(int thread, int threads) const {
    auto* words = reinterpret_cast<int32_t*>(header);
    for (int i = thread; i < cleared_bytes / sizeof(int32_t); i += threads) words[i] = 0;
  }

  // Whoever makes the list calls this once for each group.
  __device__ __forceinline__ void enlist_if_long(int64_t group, int64_t rows) const {
    if (rows <= short_rows) return;
    const int chunks = chunks_of(rows);
    const int first_partial = chunks > 1 ? atomicAdd(&header->partials, chunks) : 0;
    LongTask* slots = tasks + atomicAdd(&header->tasks, chunks);
    for (int chunk = 0; chunk < chunks; ++chunk) slots[chunk] = {group, chunk, first_partial};
  }

  // The same for one thread's share of a finished list.
  __device__ __forceinline__ void enlist_long_groups(int64_t thread, int64_t threads) const {
    for (int64_t group = thread; group < groups; group += threads) {
      enlist_if_long(group, list.end[group] - list.begin[group]);
    }
  }

  TORCHOPS_INLINE int64_t short_threads() const { return short_blocks * geometry::kSegmentThreads; }

  // The first blocks share the long tasks. A thread of the last ones takes one item, which is a
  // vector of a group, in each round.
  Grid grid() const {
    return {dim3(greater<int64_t>(long_blocks, first_short_block + short_blocks)),
            geometry::kSegmentThreads};
  }
};

// A sparse list leaves keys out, so a new target starts as a copy. Call this before grouping, whose
// work the copy would drive from the cache.
inline void keep_unlisted_keys(const ScatterJob& job, const Segments& segments,
                               const Context& context) {
  if (segments.sparse) copy_target(job, context);
}

// Calls enlist_if_long for every group.
void enlist_long_groups(const ScatterJob& job, const Segments& segments, const Context& context);

// Reduces the groups, whose long ones have been enlisted.
void reduce_segments(const ScatterJob& job, const Segments& segments, const Context& context);

// One for each kind of reduction, in files of their own so that they compile in parallel.
void sum_float_segments(const ScatterJob& job, const Segments& segments, const Context& context);
void reduce_segments_by_bits(const ScatterJob& job, const Segments& segments,
                             const Context& context);
void multiply_segments(const ScatterJob& job, const Segments& segments, const Context& context);

}  // namespace torchops::cuda
