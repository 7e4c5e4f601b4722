// Plans the strategy that adds integers straight to the target.
#include <algorithm>

#include "core/problem/thresholds.h"
#include "cuda/scatter/geometry.h"
#include "cuda/scatter/strategies.h"

namespace torchops {

std::optional<ScatterPlan> plan_atomic(const ScatterProblem& problem, DeviceLimits limits) {
  using namespace geometry;
  using namespace thresholds;
  const Rows& out = problem.out;
  const int64_t last_offset =
      (problem.index.keys() - 1) * out.row_stride + (problem.width - 1) * out.column_stride;
  if (combine_of(problem) != Combine::IntegerSum || counts_updates(problem) ||
      size_of(problem.dtype) < 4 || !has_near_rows(problem) || last_offset >= UINT32_MAX) {
    return std::nullopt;
  }
  // Neighbouring threads, and then blocks, take what lies side by side in the target.
  const bool by_columns = out.column_stride > out.row_stride;
  const int64_t strips = by_columns ? problem.width : ceil_div(problem.width, kAtomicMaxStripWidth);
  const int64_t strip_width = ceil_div(problem.width, strips);
  const int64_t block_rows = kAtomicThreads / strip_width;
  const int64_t batches = ceil_div(problem.index.updates(), block_rows * kAtomicBatch);
  const int64_t tiles = strips * batches;
  if (tiles > INT32_MAX) return std::nullopt;
  const int64_t blocks =
      std::min(tiles, int64_t{limits.multiprocessors} * kAtomicBlocksPerMultiprocessor);

  ScratchLayout scratch;
  scratch.add(blocks * int64_t{sizeof(int32_t)});
  return ScatterPlan{{"atomic", problem.in_place ? 1 : 2, scratch.bytes()},
                     AtomicPlan{.blocks = static_cast<int>(blocks),
                                .strip_width = static_cast<int>(strip_width),
                                .block_rows = static_cast<int>(block_rows),
                                .strips = static_cast<uint32_t>(strips),
                                .batches = static_cast<uint32_t>(batches),
                                .by_columns = by_columns}};
}

}  // namespace torchops
