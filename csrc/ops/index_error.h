#pragma once

#include "core/index_fault.h"
#include "ops/torch.h"

namespace torchops::ops {

// The one wording of a bad index, on either device.
[[noreturn]] inline void raise_index_error(const IndexFault& fault) {
  const bool is_offset = fault.kind == FaultKind::Offset;
  C10_THROW_ERROR(IndexError,
                  c10::str(fault.op, "(): ", is_offset ? "offset " : "index ", fault.value,
                           " at position ", fault.position, " is out of range [", fault.lowest,
                           ", ", fault.limit, ")", is_offset ? "; offsets must not decrease" : ""));
}

}  // namespace torchops::ops
