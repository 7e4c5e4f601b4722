// A bad index, as a kernel reports it.
#pragma once

#include <cstdint>

namespace torchops {

// FirstOffset and LastOffset are the ends of offsets that must cover all updates.
enum class FaultKind : uint8_t { Index, Offset, FirstOffset, LastOffset };

// `value`, at flat `position` of its tensor (expanded dims apart), is not in [lowest, limit).
struct IndexFault {
  const char* op;  // a static host string
  FaultKind kind;
  int64_t value, position, lowest, limit;
};

// Lives in host memory that the device can write, so that reporting needs no synchronization.
struct FaultRecord {
  enum State : uint8_t { kEmpty, kClaimed, kReady };
  uint32_t state;
  IndexFault fault;
};

}  // namespace torchops
