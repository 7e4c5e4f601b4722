// What a scatter needs from a strategy. One that does not serve all of it is never asked to plan.
#pragma once

#include <array>
#include <string_view>

#include "core/problem/scatter.h"

namespace torchops {

using ScatterNeeds = uint32_t;

namespace needs {

// A problem has exactly one of these reductions. Means count as sums.
inline constexpr ScatterNeeds kFloatSum = 1U << 0;
inline constexpr ScatterNeeds kPlainIntegerSum = 1U << 1;  // 32 or 64 bits, with nothing to count
inline constexpr ScatterNeeds kIntegerSum = 1U << 2;       // any other
inline constexpr ScatterNeeds kExtreme = 1U << 3;          // also `and` and `or` of bools
inline constexpr ScatterNeeds kSet = 1U << 4;
inline constexpr ScatterNeeds kPositions = 1U << 5;
inline constexpr ScatterNeeds kProduct = 1U << 6;
// It brings either an index or the groups themselves.
inline constexpr ScatterNeeds kIndex = 1U << 7;
inline constexpr ScatterNeeds kGroups = 1U << 8;
inline constexpr ScatterNeeds kIndirectTerms = 1U << 9;

// Of each bit above, for Python.
inline constexpr std::array<std::string_view, 10> kNames{
    "float_sum", "plain_integer_sum", "integer_sum", "extreme", "set",
    "positions", "product",           "index",       "groups",  "indirect_terms"};

inline constexpr ScatterNeeds kSumsAndExtremes =
    kFloatSum | kPlainIntegerSum | kIntegerSum | kExtreme;
inline constexpr ScatterNeeds kAll = (1U << kNames.size()) - 1;

}  // namespace needs

// Whether update u is anything other than row u of src.
inline bool has_indirect_terms(const ScatterProblem& problem) {
  return problem.source_rows || problem.weights != nullptr || problem.computed != nullptr;
}

// Whether a result depends on how many updates its slot gets, or on whether it gets any.
inline bool counts_updates(const ScatterProblem& problem) {
  return problem.reduce == ScatterReduce::Mean || !problem.include_self;
}

// Whether update numbers or keys outgrow an int32.
inline bool needs_wide_groups(const ScatterIndex& index) {
  return greater(index.updates(), index.keys()) >= INT32_MAX;
}

inline ScatterNeeds reduction_needed(const ScatterProblem& problem) {
  using enum ScatterReduce;
  const ScatterReduce reduce = problem.reduce;
  if (reduce == Set) return needs::kSet;
  if (reduce == ArgMax || reduce == ArgMin) return needs::kPositions;
  if (reduce == Amax || reduce == Amin || problem.dtype == DType::Bool) return needs::kExtreme;
  if (reduce == Prod) return needs::kProduct;
  if (is_floating(problem.dtype)) return needs::kFloatSum;
  return size_of(problem.dtype) >= 4 && !counts_updates(problem) ? needs::kPlainIntegerSum
                                                                 : needs::kIntegerSum;
}

inline bool can_serve(ScatterNeeds served, const ScatterProblem& problem) {
  const ScatterNeeds needed = reduction_needed(problem) |
                              (problem.groups.offsets ? needs::kGroups : needs::kIndex) |
                              (has_indirect_terms(problem) ? needs::kIndirectTerms : 0);
  return (needed & ~served) == 0;
}

}  // namespace torchops
