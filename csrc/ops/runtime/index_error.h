#pragma once

#include "core/problem/index_fault.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// The rule that was broken, where the range alone does not show it.
inline std::string broken_rule(const IndexFault& fault) {
  if (fault.kind == FaultKind::Index) {
    return fault.lowest < fault.limit ? "" : "; no index is valid for a size of 0";
  }
  const int64_t count = fault.limit - 1;
  if (fault.kind == FaultKind::FirstOffset) return "; offsets must start at 0";
  if (fault.kind == FaultKind::LastOffset) {
    return c10::str("; offsets must end at the number of elements, ", count);
  }
  if (fault.value > count) {
    return c10::str("; offsets must not exceed the number of elements, ", count);
  }
  return fault.value < 0 ? "; offsets must not be negative" : "; offsets must not decrease";
}

// Raises the error for a bad index, in the same words on either device.
[[noreturn]] inline void raise_index_error(const IndexFault& fault) {
  C10_THROW_ERROR(IndexError,
                  c10::str(fault.op, "(): ", fault.kind == FaultKind::Index ? "index " : "offset ",
                           fault.value, " at position ", fault.position, " is out of range [",
                           fault.lowest, ", ", fault.limit, ")", broken_rule(fault)));
}

}  // namespace torchops::ops
