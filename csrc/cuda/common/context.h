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
  DeviceLimits limits;  // of the part of the device that the stream may use
  FaultRecord* fault;
};

DeviceLimits query_limits(int device);

// `limits`, with only the multiprocessors of the stream's green context, if it has one.
DeviceLimits limits_of_stream(DeviceLimits limits, CUstream_st* stream);

// An empty record that lives as long as the process. Safe during graph capture.
FaultRecord* allocate_fault_record();

// The same for a zero, to which write_in_turn() may write.
uint32_t* allocate_progress_word();

// Has the stream write `value` once its earlier work, and all that it wrote, can be seen. Unlike an
// event, the host can then test for that without a call to the driver.
void write_in_turn(CUstream_st* stream, uint32_t* word, uint32_t value);

}  // namespace torchops::cuda
