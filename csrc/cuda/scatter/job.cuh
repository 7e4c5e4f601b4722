// What every scatter kernel is given, and what it does about a bad index.
#pragma once

#include "core/numeric/ordering.h"
#include "core/numeric/slot_result.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/scatter/geometry.h"
#include "cuda/scatter/key_reader.cuh"

namespace torchops::cuda {

// Eight bytes of the NaN of a real type or of a complex type's parts; zeros for an integer.
inline uint64_t poison_bits(DType type) {
  if (type == DType::Complex32) type = DType::Float16;
  if (type == DType::Complex64) type = DType::Float32;
  if (type == DType::Complex128) type = DType::Float64;
  if (!is_floating(type)) return 0;
  return visit_float(type, []<typename T>(T) -> uint64_t {
    return Format<T>::kNan * (UINT64_MAX / static_cast<BitsOf<T>>(UINT64_MAX));
  });
}

// Pass it as `const __grid_constant__`, so that calls can take its address without a copy.
struct ScatterJob : ScatterProblem {
  KeyReader reader;
  FaultRecord* fault;
  SumRule rule;
  bool counts;
  int element_bytes;
  uint64_t poison;

  ScatterJob(const ScatterProblem& problem, const Context& context)
      : ScatterProblem(problem),
        reader(problem.index),
        fault(context.fault),
        rule{problem.include_self, problem.reduce == ScatterReduce::Mean},
        counts(counts_updates(problem)),
        element_bytes(size_of(problem.dtype)),
        poison(poison_bits(problem.dtype)) {}

  template <typename Bits>
  Ordering<Bits> ordering() const {
    using enum ScatterReduce;
    return Ordering<Bits>::of(dtype, reduce != Amin && reduce != ArgMin && reduce != Prod);
  }

  template <typename Value>
  __device__ __forceinline__ Value old_value(int64_t key, int64_t column) const {
    return self.data == nullptr ? Value{} : *self.at<Value>(key, column);
  }

  __device__ __forceinline__ bool failed_earlier() const {
    return prior_fault != nullptr && *prior_fault != 0;
  }

  __device__ __forceinline__ bool is_bad_source(int64_t update) const {
    return static_cast<uint64_t>(source_rows[update]) >= static_cast<uint64_t>(source_limit);
  }

  // For a whole grid: whether this thread's share of the source rows fails the check, if any.
  __device__ __forceinline__ bool finds_bad_source() const {
    bool bad = false;
    const int64_t checked = source_limit > 0 ? index.updates() : 0;
#pragma unroll 4
    for (int64_t update = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; update < checked;
         update += int64_t{gridDim.x} * blockDim.x) {
      bad |= is_bad_source(update);
    }
    return bad;
  }

  // One column of a batch that is not empty. The row stride fits an int, in bytes.
  template <typename Value, int kCount>
  __device__ __forceinline__ void load(const Batch& batch, int64_t column,
                                       Value (&values)[kCount]) const {
    const Value* first = src.at<Value>(batch.first, column);
    const int row_bytes = static_cast<int>(src.row_stride) * static_cast<int>(sizeof(Value));
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = load_at(first, batch.distance(i), row_bytes);
  }
};

// After a bad index, `blocks` whole blocks call this instead of writing results, each with its
// number among them. Kernels only set a flag, which keeps their loops short, so block 0 finds and
// reports the first bad index here. Together they fill a new output with NaN or zeros.
inline __device__ __noinline__ void abandon(const ScatterJob& job, int64_t block, int64_t blocks) {
  if (block == 0 && job.index.values && !job.failed_earlier()) {
    __shared__ unsigned first_thread;
    if (threadIdx.x == 0) first_thread = blockDim.x;
    for (int64_t first = 0; first < job.index.updates(); first += blockDim.x) {
      const int64_t update = first + threadIdx.x;
      const bool exists = update < job.index.updates();
      const bool bad_source = exists && job.source_limit > 0 && job.is_bad_source(update);
      const bool bad = bad_source || (exists && job.reader.is_bad(job.reader.value(update)));
      if (!__syncthreads_or(bad)) continue;
      if (bad) atomicMin(&first_thread, threadIdx.x);
      __syncthreads();
      if (threadIdx.x != first_thread) break;
      report_fault(job.fault, bad_source
                                  ? IndexFault{job.source_op, FaultKind::Index,
                                               job.source_rows[update], update, 0, job.source_limit}
                                  : job.reader.fault(job.op, update));
      break;
    }
  }
  const int64_t outputs = job.index.keys() * job.width;
  if (job.in_place && job.positions == nullptr) return;
  for (int64_t i = block * blockDim.x + threadIdx.x; i < outputs; i += blocks * blockDim.x) {
    if (job.positions != nullptr) job.positions[i] = job.index.length;
    if (job.in_place) continue;
    const int64_t offset =
        i / job.width * job.out.row_stride + i % job.width * job.out.column_stride;
    auto* element = static_cast<uint8_t*>(job.out.data) + offset * job.element_bytes;
#pragma unroll 1
    for (int byte = 0; byte < job.element_bytes; ++byte) {
      element[byte] = static_cast<uint8_t>(job.poison >> (byte % 8 * 8));
    }
  }
}

// Whether this block is the last of `expected` to get here. If so, it sees what the others wrote.
__device__ __forceinline__ bool is_last_to_arrive(int32_t* arrivals, int expected) {
  __threadfence();
  __syncthreads();
  const bool last = __syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals, 1) == expected - 1);
  if (last) __threadfence();
  return last;
}

// For whole warps: returns cursors[i]++ where `active`. If all lanes want one cursor they share an
// atomic, since they would otherwise queue for it.
__device__ __forceinline__ uint32_t take_place(uint32_t* cursors, uint32_t i, bool active) {
  int all_same;
  __match_all_sync(kAllLanes, active ? i : ~0U, &all_same);
  if (!active) return 0;
  if (!all_same) return atomicAdd(cursors + i, 1);
  const int lane = threadIdx.x % kWarp;
  return __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(cursors + i, kWarp) : 0, 0) + lane;
}

class Scratch {
 public:
  explicit Scratch(void* data) : data_(static_cast<char*>(data)) {}

  template <typename T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

  void clear(int64_t bytes, const Context& context) const {
    if (bytes > 0) check(cudaMemsetAsync(data_, 0, bytes, context.stream));
  }

 private:
  char* data_;
};

// Sets *flag if an index is bad, and reports nothing.
void flag_bad_index(const ScatterIndex& index, int32_t* flag, const Context& context);

// Copies job.self to job.out, unless they are the same.
void copy_target(const ScatterJob& job, const Context& context);

}  // namespace torchops::cuda
