// Sizes that the CUDA scatter kernels are compiled with, and that their planner must know.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/problem/scatter.h"

namespace torchops {

// The kind of accumulator that a reduction needs.
enum class Combine : uint8_t { FloatSum, IntegerSum, Extreme, Pick, Product };

inline Combine combine_of(const ScatterProblem& problem) {
  using enum ScatterReduce;
  const ScatterReduce reduce = problem.reduce;
  if (reduce == Set || reduce == ArgMax || reduce == ArgMin) return Combine::Pick;
  if (reduce == Amax || reduce == Amin || problem.dtype == DType::Bool) return Combine::Extreme;
  if (reduce == Prod) return Combine::Product;
  return is_floating(problem.dtype) ? Combine::FloatSum : Combine::IntegerSum;
}

// Whether a table has to count the updates of each cell.
inline bool counts_updates(const ScatterProblem& problem) {
  return problem.reduce == ScatterReduce::Mean || !problem.include_self;
}

namespace geometry {

inline constexpr int kWarp = 32;

inline constexpr int kTableThreads = 1024;
// Kernels' own shared variables, beside their table.
inline constexpr int kReservedSharedBytes = 2048;
// The 32-bit digits of a floating-point cell, with at least 41 bits of headroom.
template <typename T>
inline constexpr int kCellDigits = ExactSum<T>::kLimbs - 1;

inline constexpr int kMergingBytes = 8;

inline constexpr int kOwnedQueue = 8 * kTableThreads;

inline constexpr int kChunkThreads = 512;
inline constexpr int kMaxTiles = 2 * kChunkThreads;
inline constexpr int kSurveyBytes = kTableThreads * sizeof(int32_t);
inline constexpr int kMaxTileCells = 1 << 16;
constexpr int chunk_capacity(int element_bytes) {
  return kChunkThreads * (element_bytes == 8 ? 8 : 16);
}

inline constexpr int kAtomicThreads = 256;
inline constexpr int kAtomicBatch = 8;
inline constexpr int kAtomicBlocksPerMultiprocessor = 4;

inline constexpr int kCountThreads = 1024;
inline constexpr int kFewCountThreads = 256;
inline constexpr int kCountBatch = 8;

// For each warp, the cells that wait to be listed as groups.
inline constexpr int kWaitingCells = 2 * kWarp;
inline constexpr int kWaitingBytes = kTableThreads / kWarp * kWaitingCells * sizeof(uint16_t);
static_assert(kWaitingBytes >= kSurveyBytes);

inline constexpr int kSegmentThreads = 256;
inline constexpr int kMaxTileColumns = 128;
inline constexpr int kMaxChunksPerGroup = 512;
inline constexpr int kLongTaskBytes = 16;
constexpr int full_vector(int element_bytes) { return lesser(16 / element_bytes, 8); }
constexpr int spaced_vector(int element_bytes) { return element_bytes == 8 ? 3 : 4; }
// A thread notes its unproved results in 64 bits.
constexpr int max_segment_rounds(int vector) { return lesser(64 / vector, 16); }
// Fewer where a thread's accumulators need the registers.
constexpr int segment_blocks_per_multiprocessor(int64_t state_bytes) {
  return state_bytes > 64 ? 3 : 4;
}
constexpr int partial_bytes(bool is_float64_sum) { return is_float64_sum ? 24 : 16; }

// Wide rows are taken a strip of columns at a time, so that more of a table stays in the cache.
inline constexpr int kTakeStripBytes = 1024;

}  // namespace geometry
}  // namespace torchops
