// Cutoffs that the CPU reductions' kernels read. No measurement is recorded for them.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// A shorter row does not repay merging its vector lanes.
inline constexpr int64_t kCpuRowsMinTerms = 16;
// A shorter row of 64-bit integers is searched for an extreme faster one term at a time than in
// vectors.
inline constexpr int64_t kCpuIntegerVectorMinTerms = 48;
// In the exact redo, a shorter row does not repay merging its lanes in every band.
inline constexpr int64_t kCpuRedoRowsMinTerms = 64;

}  // namespace torchops::thresholds
