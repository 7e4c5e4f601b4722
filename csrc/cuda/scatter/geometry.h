// Sizes that several CUDA scatter strategies are compiled with, and that their planners must know.
#pragma once

#include "core/numeric/exact_sum.h"
#include "core/problem/scatter_needs.h"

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

namespace geometry {

inline constexpr int kWarp = 32;

inline constexpr int kTableThreads = 1024;
// Kernels' own shared variables, beside their table.
inline constexpr int kReservedSharedBytes = 2048;
// The 32-bit digits of a floating-point cell, with at least 41 bits of headroom.
template <typename T>
inline constexpr int kCellDigits = ExactSum<T>::kLimbs - 1;

// The size of Merging, in shared_table.cuh.
inline constexpr int kMergingBytes = 8;
// A cell is numbered within its tile in 16 bits.
inline constexpr int kMaxTileCells = 1 << 16;

}  // namespace geometry
}  // namespace torchops
