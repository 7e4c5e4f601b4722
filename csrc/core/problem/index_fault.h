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
// Host and device atomics on one word are not atomic with each other, so each word has one writer.
// The three counters are equal while the record is empty, and advance in this order.
struct FaultRecord {
  uint32_t claimed;    // by the device, before it writes `fault`
  uint32_t published;  // by the device, after it has
  uint32_t taken;      // by the host, after it has read `fault`
  IndexFault fault;
};

}  // namespace torchops
