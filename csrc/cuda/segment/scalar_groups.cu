// Sums of short groups of scalars, as in the product of a CSR matrix and a vector. A thread for
// each group would read a sector for each term, so a warp loads the terms of 32 groups side by side
// into shared memory, where each lane then adds those of its own.
#include "cuda/common/resident_blocks.cuh"
#include "cuda/common/staged_launch.cuh"
#include "cuda/segment/grouped.cuh"
#include "cuda/segment/scalar_groups.h"

namespace torchops::cuda {
namespace {

constexpr int kScalarThreads = 128, kScalarBatch = 6;

// Leaves the caches to the elements of src, which several terms read.
template <typename T>
__device__ __forceinline__ T read_once(const T* address) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const BitsOf<T>*>(address)));
}

// The terms at the places first, first + 32, ...; past `last`, that one's again. A source row that
// fails the check is reported, and read as row 0.
template <typename T, int kCount>
__device__ __forceinline__ void load_terms(const ScatterJob& job, const Segments& segments,
                                           uint32_t first, uint32_t last, T (&terms)[kCount]) {
  const auto place = [&](int i) { return lesser<uint32_t>(first + i * kWarp, last); };
  int64_t rows[kCount];
  T weights[kCount];
  const auto read_rows = [&](const auto* values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = read_once(values + place(i));
  };
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    rows[i] = place(i);
    if (job.weights != nullptr)
      weights[i] = read_once(static_cast<const T*>(job.weights) + place(i));
  }
  if (job.source_rows.wide) {
    read_rows(static_cast<const int64_t*>(job.source_rows.data));
  } else if (job.source_rows) {
    read_rows(static_cast<const int32_t*>(job.source_rows.data));
  }
  const uint64_t limit = job.source_limit > 0 ? job.source_limit : UINT64_MAX;
  int bad = -1;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool is_good = static_cast<uint64_t>(rows[i]) < limit;
    if (!is_good) bad = i;
    terms[i] = load_at(job.src.at<T>(is_good ? rows[i] : 0, 0), 0, 0);
  }
  if (job.weights != nullptr) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) terms[i] = rounded_product(weights[i], terms[i]);
  }
  if (bad >= 0) report_source(job, segments, place(bad));
}

template <typename T>
__device__ __noinline__ T redo_group(const ScatterJob& job, const Segments& segments,
                                     uint32_t begin, uint32_t end, T self) {
  ExactSum<T> sum{};
  for (uint32_t place = begin; place < end; ++place) {
    T term[1];
    load_terms(job, segments, place, place, term);
    sum.add(term[0]);
  }
  return slot_result(sum, self, end - begin, job.rule);
}

template <typename T>
__global__ __launch_bounds__(kScalarThreads, resident_blocks(kScalarThreads, 10)) void sum_by_warp(
    const __grid_constant__ ScatterJob job, const __grid_constant__ Segments segments) {
  let_next_kernel_start();
  if (job.failed_earlier() || segments.header->bad_offsets != 0) return;
  __shared__ T staged_by_warp[kScalarThreads / kWarp][kWarp * kScalarBatch];
  T* staged = staged_by_warp[threadIdx.x / kWarp];
  const uint32_t lane = threadIdx.x % kWarp;
  const int64_t group = int64_t{blockIdx.x} * kScalarThreads + threadIdx.x;
  const auto begin = static_cast<uint32_t>(job.groups.offsets[lesser(group, segments.groups)]);
  const auto end = static_cast<uint32_t>(job.groups.offsets[lesser(group + 1, segments.groups)]);
  const bool is_long = end - begin > segments.short_rows;

  FastSum<T> sum{};
  const uint32_t warp_end = __shfl_sync(kAllLanes, end, kWarp - 1);
#pragma unroll 1
  for (uint32_t first = __shfl_sync(kAllLanes, begin, 0); first < warp_end;) {
    if (const unsigned skipped =
            __ballot_sync(kAllLanes, is_long && begin <= first && first < end)) {
      first = __shfl_sync(kAllLanes, end, __ffs(skipped) - 1);
      continue;
    }
    const uint32_t stop = lesser(first + kWarp * kScalarBatch, warp_end);
    T terms[kScalarBatch];
    load_terms(job, segments, first + lane, stop - 1, terms);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kScalarBatch; ++i) staged[i * kWarp + lane] = terms[i];
    __syncwarp();
    for (uint32_t place = greater(begin, first); !is_long && place < lesser(end, stop); ++place) {
      sum.add(staged[place - first]);
    }
    first = stop;
  }

  if (group >= segments.groups || is_long) return;
  const T self = job.old_value<T>(group, 0);
  T result;
  if (!try_slot_result(sum, self, end - begin, job.rule, result)) {
    result = redo_group(job, segments, begin, end, self);
  }
  *job.out.at<T>(group, 0) = result;
}

}  // namespace

void sum_scalar_groups(const ScatterJob& job, const Segments& segments, const Context& context) {
  visit_float(job.dtype, [&]<typename T>(T) {
    launch<sum_by_warp<T>>(
        context, {dim3(ceil_div(segments.groups, kScalarThreads)), kScalarThreads}, job, segments);
  });
}

}  // namespace torchops::cuda
