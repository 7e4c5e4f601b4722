#include "ops/runtime/memory_limits.h"

#include <c10/core/CPUAllocator.h>

#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

// Each piece of a scatter groups its updates again, so pieces are as large as the promise allows.
constexpr int64_t kPieceBytes = 64 << 20;
// A product needs as much again, to group a chunk of its updates.
constexpr int64_t kPassBytes = 32 << 20;

constexpr int64_t kForcedPieceBytes = 256;
constexpr int64_t kForcedPassBytes = 8 << 10;

}  // namespace

int64_t max_piece_bytes() {
  return forced_strategy() == "pieces" ? kForcedPieceBytes : kPieceBytes;
}

int64_t max_pass_bytes() { return forced_strategy() == "passes" ? kForcedPassBytes : kPassBytes; }

void expect_scratch(int64_t bytes, at::Device device) {
  TORCH_CHECK_WITH(OutOfMemoryError, forced_strategy() != "passes", "torchops: scratch is refused");
  if (!device.is_cpu() || bytes <= kPassBytes) return;
  try {
    // Pages that are never touched cost nothing.
    const c10::DataPtr trial = c10::GetCPUAllocator()->allocate(static_cast<size_t>(bytes));
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.msg());
  }
}

}  // namespace torchops::ops
