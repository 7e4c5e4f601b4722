#include "cuda/group/group_plan.h"

namespace torchops {
namespace {

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// With more keys than this for each update, only the keys that occur become groups. Out of place
// that takes a copy first, so it starts later.
constexpr int64_t kSparseKeysPerUpdateInPlace = 2;
constexpr int64_t kSparseKeysPerUpdate = 8;

}  // namespace

bool is_sparse(const ScatterProblem& problem) {
  // A segment reduction moves whole rows, which is slow where the target is stored by columns.
  const bool by_columns = problem.width > 1 && problem.out.column_stride > problem.out.row_stride;
  const int64_t keys_per_update = problem.in_place ? kSparseKeysPerUpdateInPlace
                                  : by_columns     ? 1
                                                   : kSparseKeysPerUpdate;
  return problem.positions == nullptr &&
         problem.index.keys() > keys_per_update * problem.index.updates();
}

bool can_carry_values(const ScatterProblem& problem) {
  return problem.width == 1 && !has_indirect_terms(problem) && combine_of(problem) != Combine::Pick;
}

// Without a hash table, leaving out the empty keys costs only the copy of a new target. That is
// cheaper than reducing them, unless their rows move as vectors.
bool is_sparse_once_sorted(const ScatterProblem& problem) {
  return is_sparse(problem) || (problem.positions == nullptr && !has_aligned_vectors(problem) &&
                                problem.index.keys() > problem.index.updates());
}

}  // namespace torchops
