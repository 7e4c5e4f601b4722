// Where CUDA kernels leave a bad index for the thread that called them, and how that thread waits.
#pragma once

#include "core/problem/index_fault.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// One for each calling thread and device. Not defined in a CPU-only build.
class FaultInbox;

// For these three, the device is current.

FaultInbox& inbox_of_caller(c10::DeviceIndex device);

// Raises a fault that has arrived. Otherwise returns, without waiting, the record to report to.
FaultRecord* raise_or_get_record(FaultInbox& inbox);

// Call after launching, on `stream`, kernels that check indices.
void note_index_checks(FaultInbox& inbox, c10::Stream stream);

}  // namespace torchops::ops
