// Assignments through indices, in one launch: check the index and find each key's last update, then
// write. plan.h lists the strategies. All but Local need scratch, and their blocks resident at
// once.
#include "cuda/assign/last_updates.cuh"
#include "cuda/common/staged_launch.cuh"

namespace torchops::cuda {
namespace {

__device__ __forceinline__ uint32_t grid_thread() {
  return blockIdx.x * kAssignThreads + threadIdx.x;
}
__device__ __forceinline__ uint32_t grid_threads() { return gridDim.x * kAssignThreads; }

__device__ __forceinline__ void clear(uint4* memory, int64_t bytes, uint32_t thread,
                                      uint32_t threads) {
  for (int64_t i = thread; i < bytes / int64_t{sizeof(uint4)}; i += threads) memory[i] = {};
}

template <typename Unit>
__device__ __forceinline__ Unit load_unit(const AssignJob& job, uint32_t update, uint32_t column) {
  if (job.source == nullptr) {
    Unit unit;
    memcpy(&unit, job.value, sizeof(Unit));
    return unit;
  }
  return __ldg(reinterpret_cast<const Unit*>(job.source + job.source_of_update(update) +
                                             job.source_of_column(column)));
}

template <typename Unit>
__device__ __forceinline__ void store_unit(const AssignJob& job, int64_t row_offset,
                                           uint32_t column, Unit unit) {
  *reinterpret_cast<Unit*>(job.target + row_offset + job.target_of_column(column)) = unit;
}

// Writes the updates for which is_last(update, key). Units are numbered (outer column, update,
// inner column), so that neighbouring threads take what is likeliest to lie side by side.
template <typename Unit, typename IsLast>
__device__ __forceinline__ void write_by_update(const AssignJob& job, IsLast is_last) {
  const auto inner = static_cast<uint32_t>(job.inner_columns);
  AssignBatch batch{grid_thread(), grid_threads(),
                    static_cast<uint32_t>(job.updates * job.columns)};
  for (; batch.has(0); batch.first += kAssignBatch * batch.step) {
    uint32_t updates[kAssignBatch], columns[kAssignBatch];
    Unit units[kAssignBatch];
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      const uint32_t piece = job.by_inner_columns.divide_narrow(batch[i]);
      const uint32_t outer = job.by_updates.divide_narrow(piece);
      updates[i] = piece - outer * static_cast<uint32_t>(job.updates);
      columns[i] = outer * inner + (batch[i] - piece * inner);
      units[i] = load_unit<Unit>(job, updates[i], columns[i]);
    }
    const Destinations to = job.locate(updates);
    bool writes[kAssignBatch];
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) writes[i] = is_last(updates[i], to.keys[i]);
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      if (batch.has(i) && writes[i]) store_unit(job, to.offsets[i], columns[i], units[i]);
    }
  }
}

// Keys that have an update, with its number. A warp lists them, so that no lane idles on the rest.
struct Winner {
  uint32_t key, update;
};
constexpr uint32_t kWarpKeys = kWarp * kAssignBatch;

union SharedMemory {
  RepeatFilter filter;
  Winner winners[kAssignThreads / kWarp][kWarpKeys];
};

template <typename Unit>
__device__ __forceinline__ void write_by_slot(const AssignJob& job, const uint32_t* table,
                                              Winner* winners) {
  const uint32_t lane = threadIdx.x % kWarp;
  const auto keys = static_cast<uint32_t>(job.keys);
  const auto columns = static_cast<uint32_t>(job.columns);
  const uint32_t step = grid_threads() * kAssignBatch;
  uint32_t entries[kAssignBatch];
  const auto fetch = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      entries[i] = first + i * kWarp < keys ? table[first + i * kWarp] : 0;
    }
  };
  uint32_t first = grid_thread() / kWarp * kWarpKeys;
  for (fetch(first + lane); first < keys; first += step) {
    uint32_t count = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      const unsigned live = __ballot_sync(kAllLanes, entries[i] != 0);
      if (entries[i] != 0) {
        winners[count + __popc(live & ((1U << lane) - 1))] = {first + i * kWarp + lane,
                                                              entries[i] - 1};
      }
      count += __popc(live);
    }
    __syncwarp();
    fetch(first + step + lane);
#pragma unroll 1
    for (AssignBatch batch{lane, kWarp, count * columns}; batch.has(0); batch.first += kWarpKeys) {
      uint32_t rows[kAssignBatch];
      Unit units[kAssignBatch];
#pragma unroll
      for (int i = 0; i < kAssignBatch; ++i) {
        rows[i] = job.by_columns.divide_narrow(batch[i]);
        units[i] = load_unit<Unit>(job, winners[rows[i]].update, batch[i] - rows[i] * columns);
      }
#pragma unroll
      for (int i = 0; i < kAssignBatch; ++i) {
        if (!batch.has(i)) break;
        store_unit(job, job.target_of_key(winners[rows[i]].key), batch[i] - rows[i] * columns,
                   units[i]);
      }
    }
  }
}

// The two surveys return this thread's first update with a bad index.

__device__ __forceinline__ uint32_t survey_in_block(const AssignJob& job, OverwriteMarks marks) {
  uint32_t first_bad = kNoUpdate;
  // Later updates go first, so that an earlier one seldom has to replace an entry.
  const auto count = static_cast<uint32_t>(job.updates);
  AssignBatch batch{threadIdx.x, kAssignThreads, count};
  for (; batch.has(0); batch.first += kAssignBatch * batch.step) {
    uint32_t updates[kAssignBatch];
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) updates[i] = count - 1 - batch[i];
    const Destinations to = job.locate(updates);
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      if (to.bad[i]) first_bad = updates[i];
      if (job.order_matters && batch.has(i)) marks.enter(to.keys[i], updates[i]);
    }
  }
  return first_bad;
}

__device__ __forceinline__ uint32_t survey_in_grid(const AssignJob& job, uint32_t* table,
                                                   RepeatFilter& filter) {
  const OverwriteMarks marks(table, job.hash_entries);
  const bool finds_last = job.strategy != AssignStrategy::Checked;
  const bool hashes = job.strategy == AssignStrategy::ByHash;
  uint32_t first_bad = kNoUpdate;
  AssignBatch batch{grid_thread(), grid_threads(), static_cast<uint32_t>(job.updates)};
  for (uint32_t round = 0; batch.first - threadIdx.x < batch.end;
       ++round, batch.first += kAssignBatch * batch.step) {
    const Destinations to = job.locate(batch);
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      if (to.bad[i]) first_bad = lesser(first_bad, batch[i]);
    }
    if (!finds_last) continue;
    bool overwritten[kAssignBatch];
    filter.find(batch, to, round, overwritten);
#pragma unroll
    for (int i = 0; i < kAssignBatch; ++i) {
      if (!batch.has(i) || to.bad[i]) continue;
      if (overwritten[i]) {
        if (hashes) marks.mark(batch[i]);
      } else if (hashes) {
        marks.enter(to.keys[i], batch[i]);
      } else {
        // In PTX because, in a kernel with a fence, atomicMax would send the old value back.
        asm volatile("red.global.max.u32 [%0], %1;"
                     :
                     : "l"(table + to.keys[i]), "r"(batch[i] + 1)
                     : "memory");
      }
    }
  }
  return first_bad;
}

template <typename Unit>
__global__ __launch_bounds__(kAssignThreads) void assign_local(
    const __grid_constant__ AssignJob job) {
  extern __shared__ uint4 shared_table[];
  clear(shared_table, job.cleared_bytes, threadIdx.x, kAssignThreads);
  __syncthreads();
  const OverwriteMarks marks(shared_table, job.hash_entries);
  const uint32_t first_bad = first_in_block(survey_in_block(job, marks));
  if (first_bad != kNoUpdate) return abandon(job, first_bad);
  write_by_update<Unit>(
      job, [&](uint32_t update, uint32_t) { return !job.order_matters || !marks.has(update); });
}

template <typename Unit>
__global__ __launch_bounds__(kAssignThreads) void assign_together(
    const __grid_constant__ AssignJob job, uint4* scratch) {
  __shared__ SharedMemory shared;
  if (job.cleared_bytes > 0) {
    shared.filter.clear();
    clear(scratch, job.cleared_bytes, grid_thread(), grid_threads());
    wait_for_grid();
  }
  auto* table = reinterpret_cast<uint32_t*>(scratch);
  uint32_t* block_faults = table + job.cleared_bytes / int64_t{sizeof(uint32_t)};
  uint32_t first_bad = first_in_block(survey_in_grid(job, table, shared.filter));
  if (threadIdx.x == 0) block_faults[blockIdx.x] = first_bad;
  wait_for_grid();
  for (uint32_t block = threadIdx.x; block < gridDim.x; block += kAssignThreads) {
    first_bad = lesser(first_bad, block_faults[block]);
  }
  first_bad = first_in_block(first_bad);
  if (first_bad != kNoUpdate) return abandon(job, first_bad);

  if (job.strategy == AssignStrategy::BySlot) {
    return write_by_slot<Unit>(job, table, shared.winners[threadIdx.x / kWarp]);
  }
  const OverwriteMarks marks(table, job.hash_entries);
  write_by_update<Unit>(job, [&](uint32_t update, uint32_t key) {
    if (job.strategy == AssignStrategy::ByUpdate) return table[key] == update + 1;
    return job.strategy == AssignStrategy::Checked || !marks.has(update);
  });
}

template <typename Unit>
void launch_assign(const AssignJob& job, int blocks, void* scratch, const Context& context) {
  if (job.strategy == AssignStrategy::Local) {
    launch<assign_local<Unit>>(
        context, {dim3(blocks), kAssignThreads, static_cast<size_t>(job.cleared_bytes)}, job);
  } else {
    launch_together<assign_together<Unit>>(context, {dim3(blocks), kAssignThreads}, job,
                                           static_cast<uint4*>(scratch));
  }
}

}  // namespace

void assign(const AssignProblem& problem, const AssignPlan& plan, void* scratch,
            const Context& context) {
  const AssignJob job(problem, plan, context);
  switch (problem.unit_bytes) {
    case 1:
      return launch_assign<uint8_t>(job, plan.blocks, scratch, context);
    case 2:
      return launch_assign<uint16_t>(job, plan.blocks, scratch, context);
    case 4:
      return launch_assign<uint32_t>(job, plan.blocks, scratch, context);
    case 8:
      return launch_assign<uint2>(job, plan.blocks, scratch, context);
    default:
      return launch_assign<uint4>(job, plan.blocks, scratch, context);
  }
}

}  // namespace torchops::cuda
