// These change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// Each worker clears and merges its own copy of the sums; fewer terms a digit do not repay that.
inline constexpr int64_t kDepositMinTermsPerCell = 8;
// Two blocks' tables then fit in a multiprocessor of an A100 or H100.
inline constexpr int64_t kDepositMaxTableBytes = 80 * 1024;
// Tens of microseconds on one core, which repays waking another thread.
inline constexpr int64_t kDepositCpuGrain = 16384;

}  // namespace torchops::thresholds
