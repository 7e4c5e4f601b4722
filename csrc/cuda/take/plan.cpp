#include "cuda/take/plan.h"

#include <algorithm>

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100.

// A take sorts its index if that saves reading long rows several times from beyond the cache, and
// has enough of them to repay the sort's launches.
constexpr int64_t kOrderedTakeMinRowBytes = 128;
constexpr int64_t kOrderedTakeMinUpdatesPerKey = 3;
constexpr int64_t kOrderedTakeMinTableBytes = 48 << 20;
constexpr int64_t kOrderedTakeMinUpdates = 1 << 19;

}  // namespace

TakePlan plan_take(const TakeProblem& problem, std::string_view forced) {
  const ScatterIndex& index = problem.index;
  const int64_t row_bytes = problem.width * size_of(problem.dtype);
  const bool ordering_pays =
      row_bytes >= kOrderedTakeMinRowBytes && problem.table.row_stride != 0 &&
      problem.table.column_stride == 1 && index.updates() >= kOrderedTakeMinUpdates &&
      index.updates() >= kOrderedTakeMinUpdatesPerKey * index.keys() &&
      index.keys() * std::min<int64_t>(row_bytes, kTakeStripBytes) >= kOrderedTakeMinTableBytes;
  if (needs_wide_groups(index) || !(ordering_pays || forced == "sorted")) {
    return {{"take", 1, 0}, {}};
  }
  ScratchLayout scratch;
  scratch.add(sizeof(int32_t));
  const SortLayout sort = plan_sort(index, scratch);
  // The flag is cleared before the sort, and the rows are copied after it.
  const int launches =
      2 + sort_launches(index, std::min<int>(bit_width(index.keys() - 1), kRoughSortBits));
  return {{"take", launches, scratch.bytes()}, sort};
}

}  // namespace torchops
