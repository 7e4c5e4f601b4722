// What a CUDA entry point needs from its caller. Host code can include this without the toolkit.
#pragma once

#include "core/problem/index_fault.h"
#include "core/problem/plan.h"

struct CUstream_st;

namespace torchops::cuda {

// The stream's device is current for as long as the call lasts.
struct Context {
  CUstream_st* stream;
  int device;
  DeviceLimits limits;
  FaultRecord* fault;
};

DeviceLimits query_limits(int device);

// An empty record that lives as long as the process. Safe during graph capture.
FaultRecord* allocate_fault_record();

}  // namespace torchops::cuda
