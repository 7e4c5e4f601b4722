// How much memory an operator takes beside its result. No limit changes a result.
//
// Tests shrink the limits by forcing a strategy named "pieces", for copies, or "passes", under
// which no scatter gets its scratch.
#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// An operand that must be copied, or whose terms must be stored, is taken in pieces of this size.
int64_t max_piece_bytes();

// For the accumulators of one pass, when a scatter cannot have its scratch.
int64_t max_pass_bytes();

// Throws c10::OutOfMemoryError if scratch of this size is not to be had. CUDA's allocator does so
// itself, but a CPU kernel would find out only after it has begun to write.
void expect_scratch(int64_t bytes, at::Device device);

// Memory ran out with a target partly written, so the call must not be tried again.
class OutOfMemoryMidway : public c10::OutOfMemoryError {
 public:
  explicit OutOfMemoryMidway(const c10::OutOfMemoryError& cause) : c10::OutOfMemoryError(cause) {}
};

// Calls run(). If that is out of memory, calls fall_back(), which returns false if it cannot help.
template <typename Run, typename FallBack>
void run_or_fall_back(const Run& run, const FallBack& fall_back) {
  try {
    run();
  } catch (const OutOfMemoryMidway&) {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    if (!fall_back()) throw;
  }
}

// Calls write_part(i) for each i in [0, parts). Each allocates before it writes.
template <typename WritePart>
void write_in_parts(int64_t parts, const WritePart& write_part) {
  write_part(0);
  try {
    for (int64_t i = 1; i < parts; ++i) write_part(i);
  } catch (const c10::OutOfMemoryError& error) {
    throw OutOfMemoryMidway(error);
  }
}

}  // namespace torchops::ops
