// Checks of indices and offsets that run before the kernels that trust them.
#include "cuda/scatter/index_checks.h"

#include "core/problem/offsets.h"
#include "cuda/scatter/job.cuh"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;

// Only the thread that sets the flag reports, so a call leaves one fault.
__device__ __forceinline__ bool is_first_to_set(int32_t* flag) { return atomicExch(flag, 1) == 0; }

// `record` may be null.
__global__ void find_bad_index(const char* op, const __grid_constant__ KeyReader reader,
                               int64_t lowest, int32_t* flag, FaultRecord* record) {
  const Batch batch(int64_t{blockIdx.x} * kThreads * kBatch + threadIdx.x, kThreads,
                    reader.index().updates());
  uint32_t keys[kBatch];
  if (!batch.has(0) || reader.read(batch, keys)) return;
#pragma unroll 1
  for (int i = 0; i < kBatch && batch.has(i); ++i) {
    const IndexFault fault = reader.fault(op, batch.first + i * kThreads, lowest);
    if (fault.value >= lowest && fault.value < fault.limit) continue;
    if (is_first_to_set(flag) && record != nullptr) report_fault(record, fault);
    return;
  }
}

__global__ void find_bad_offset(const char* op, IntArray offsets, int64_t count, int64_t updates,
                                int32_t* flag, FaultRecord* record) {
  const int64_t position = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (position < count && is_bad_offset(offsets, position, updates) && is_first_to_set(flag)) {
    report_fault(record, offset_fault(op, offsets, position, updates));
  }
}

void launch_index_check(const char* op, const ScatterIndex& index, int64_t lowest, int32_t* flag,
                        FaultRecord* record, const Context& context) {
  if (index.updates() == 0) return;
  launch<find_bad_index>(context, {dim3(ceil_div(index.updates(), kThreads * kBatch)), kThreads},
                         op, KeyReader(index), lowest, flag, record);
}

}  // namespace

void check_index(const char* op, const ScatterIndex& index, int64_t lowest, int32_t* flag,
                 const Context& context) {
  launch_index_check(op, index, lowest, flag, context.fault, context);
}

void flag_bad_index(const ScatterIndex& index, int32_t* flag, const Context& context) {
  launch_index_check("", index, 0, flag, nullptr, context);
}

void check_offsets(const char* op, IntArray offsets, int64_t count, int64_t updates, int32_t* flag,
                   const Context& context) {
  if (count == 0) return;
  launch<find_bad_offset>(context, {dim3(ceil_div(count, kThreads)), kThreads}, op, offsets, count,
                          updates, flag, context.fault);
}

}  // namespace torchops::cuda
