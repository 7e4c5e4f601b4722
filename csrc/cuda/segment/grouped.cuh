// What the kernels for groups from offsets share.
#pragma once

#include "cuda/segment/segments.cuh"

namespace torchops::cuda {

inline __device__ __noinline__ void report_source(const ScatterJob& job, const Segments& segments,
                                                  int64_t update) {
  if (atomicExch(&segments.header->fault, 1) != 0) return;
  report_fault(job.fault, {job.source_op, FaultKind::Index, job.source_rows[update], update, 0,
                           job.source_limit});
}

// The launches that follow the one that checked the offsets and enlisted the long groups.
void reduce_enlisted_groups(const ScatterJob& job, Segments segments, const Context& context);

}  // namespace torchops::cuda
