// What the assignment kernels are given, and how they read the indices.
#pragma once

#include "cuda/assign/plan.h"
#include "cuda/scatter/job.cuh"

namespace torchops::cuda {

using geometry::kAssignThreads;

// A thread takes this many items at once, so that their loads are in flight together.
inline constexpr int kAssignBatch = 4;
inline constexpr uint32_t kNoUpdate = UINT32_MAX;

// Items first, first + step, ... below `end`. Those past it repeat the last item, so that loads
// need no predicate.
struct AssignBatch {
  uint32_t first, step, end;

  __device__ __forceinline__ bool has(int i) const { return first + i * step < end; }
  __device__ __forceinline__ uint32_t operator[](int i) const {
    return lesser(first + i * step, end - 1);
  }
};

// Where a batch of updates go. Those with a bad index have arbitrary places.
struct Destinations {
  uint32_t keys[kAssignBatch];
  int64_t offsets[kAssignBatch];
  bool bad[kAssignBatch];
};

// Pass it as `const __grid_constant__`, so that calls can take its address without a copy.
struct AssignJob : AssignProblem {
  AssignStrategy strategy;
  uint32_t hash_entries;
  int64_t cleared_bytes;
  Divisor by_inner_columns, by_updates, by_columns;
  FaultRecord* fault;
  uint64_t poison;

  AssignJob(const AssignProblem& problem, const AssignPlan& plan, const Context& context)
      : AssignProblem(problem),
        strategy(plan.strategy),
        hash_entries(plan.hash_entries),
        cleared_bytes(plan.cleared_bytes),
        by_inner_columns(problem.inner_columns),
        by_updates(problem.updates),
        by_columns(problem.columns),
        fault(context.fault),
        poison(poison_bits(problem.dtype)) {}

  template <typename Updates>
  __device__ __forceinline__ Destinations locate(const Updates& batch) const {
    Destinations found;
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      found.keys[i] = static_cast<uint32_t>(key_of_update(batch[i]));
      found.offsets[i] = target_of_update(batch[i]);
      found.bad[i] = false;
    }
#pragma unroll 1
    for (int k = 0; k < index_count; ++k) {
      const AssignIndex& index = indices[k];
      int64_t places[kAssignBatch], values[kAssignBatch];
#pragma unroll
      for (int i = 0; i < kAssignBatch; ++i) places[i] = index.offset_of_update(batch[i]);
      look_up(index.values, values, [&](int i) { return places[i]; });
#pragma unroll
      for (int i = 0; i < kAssignBatch; ++i) {
        const int64_t slot = values[i] + (wraps_negative && values[i] < 0 ? index.slots : 0);
        found.bad[i] |= static_cast<uint64_t>(slot) >= static_cast<uint64_t>(index.slots);
        found.keys[i] += static_cast<uint32_t>(slot) * index.key_stride;
        found.offsets[i] += static_cast<uint32_t>(slot) * index.target_stride;
      }
    }
    return found;
  }
};

// For a whole block: the least of its threads' updates.
__device__ __forceinline__ uint32_t first_in_block(uint32_t update) {
  if (!__syncthreads_or(update != kNoUpdate)) return kNoUpdate;
  __shared__ uint32_t first;
  if (threadIdx.x == 0) first = kNoUpdate;
  __syncthreads();
  atomicMin(&first, update);
  __syncthreads();
  return first;
}

// The whole grid calls this instead of writing: it reports the update's bad index, and fills a new
// target with NaN or zeros.
inline __device__ __noinline__ void abandon(const AssignJob& job, uint32_t update) {
  const int64_t thread = blockIdx.x * kAssignThreads + threadIdx.x;
  if (thread == 0) report_fault(job.fault, job.fault_of(update));
  if (job.in_place) return;
  for (int64_t i = thread; i < job.keys * job.columns; i += gridDim.x * kAssignThreads) {
    const int64_t key = job.by_columns.divide(i);
    char* unit = job.target + job.target_of_key(key) + job.target_of_column(i - key * job.columns);
#pragma unroll 1
    for (int byte = 0; byte < job.unit_bytes; ++byte) {
      unit[byte] = static_cast<char>(job.poison >> (byte % 8 * 8));
    }
  }
}

}  // namespace torchops::cuda
