#pragma once

#include <cstdio>

#include "core/problem/index_fault.h"

namespace torchops::cuda {

// Leaves `fault` for the host and prints it, unless an earlier fault is still waiting there.
inline __device__ __noinline__ void report_fault(FaultRecord* record, IndexFault fault) {
  volatile uint32_t& state = record->state;
  if (state != FaultRecord::kEmpty || atomicCAS(&record->state, FaultRecord::kEmpty,
                                                FaultRecord::kClaimed) != FaultRecord::kEmpty) {
    return;
  }
  record->fault = fault;
  __threadfence_system();
  state = FaultRecord::kReady;
  printf("torchops: %s %lld at position %lld is out of range [%lld, %lld)\n",
         fault.kind == FaultKind::Index ? "index" : "offset", static_cast<long long>(fault.value),
         static_cast<long long>(fault.position), static_cast<long long>(fault.lowest),
         static_cast<long long>(fault.limit));
}

}  // namespace torchops::cuda
