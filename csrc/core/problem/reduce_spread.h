// What Var, Std and Norm ask of their accumulators, on either device.
#pragma once

#include "core/numeric/moments.h"
#include "core/problem/reduce.h"

namespace torchops {

// Keeps the degrees of freedom within what a SpreadRule takes.
inline constexpr double kMaxCorrection = 0x1p62;

TORCHOPS_INLINE SpreadRule spread_rule(const ReduceProblem& problem) {
  if (problem.reduction == Reduction::Norm) return {false, true, problem.terms, 1};
  const double degrees = static_cast<double>(problem.terms) - problem.correction;
  return {true, problem.reduction == Reduction::Std, problem.terms, greater(degrees, 0.0)};
}

}  // namespace torchops
