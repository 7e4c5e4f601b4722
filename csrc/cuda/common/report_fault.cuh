#pragma once

#include <cstdio>

#include "core/problem/index_fault.h"

namespace torchops::cuda {

// Leaves `fault` for the host and prints it, unless an earlier fault is still waiting there.
inline __device__ __noinline__ void report_fault(FaultRecord* record, IndexFault fault) {
  volatile FaultRecord& shared = *record;
  const uint32_t taken = shared.taken;
  if (shared.claimed != taken || atomicCAS(&record->claimed, taken, taken + 1) != taken) return;
  record->fault = fault;
  __threadfence_system();
  shared.published = taken + 1;
  printf("torchops: %s %lld at position %lld is out of range [%lld, %lld)\n",
         fault.kind == FaultKind::Index ? "index" : "offset", static_cast<long long>(fault.value),
         static_cast<long long>(fault.position), static_cast<long long>(fault.lowest),
         static_cast<long long>(fault.limit));
}

}  // namespace torchops::cuda
