#include "cuda/scatter/atomic_plan.h"

#include <algorithm>

#include "cuda/scatter/table_plan.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// Atomics on the target cost least to start, and most for each element. Where `table` fits, it
// takes over at this many elements for each of its bytes,
constexpr int64_t kAtomicMaxElementsPerTableByte = 48;
// or at this many in all,
constexpr int64_t kAtomicMaxElementsOfFewSlots = 9 << 17;
// but in place not before the atomics take as long as its second launch would.
constexpr int64_t kAtomicElementsOfOneLaunch = 1 << 19;
// Where no table fits, atomics take every call below this size.
constexpr int64_t kAtomicMaxElements = 3 << 20;
// They take larger ones if too few updates meet in a slot to repay grouping them. How few depends
// on whether updates are scalars, narrow rows or wide rows.
constexpr int64_t kAtomicMaxNarrowWidth = 8;
constexpr int64_t kAtomicMaxScalarsPerKey = 2;
constexpr int64_t kAtomicMaxNarrowRowsPerKey = 16;
constexpr int64_t kAtomicMinWideKeysPerUpdate = 4;
// Wider strips would leave a block too few rows to collect a busy one's updates.
constexpr int64_t kAtomicMaxStripWidth = 128;

bool atomics_pay(const ScatterProblem& problem, DeviceLimits limits) {
  const int64_t elements = elements_of(problem);
  if (const auto table = plan_table(problem, limits, When::Possible)) {
    return elements < std::clamp(kAtomicMaxElementsPerTableByte * bytes_of_one_replica(table->plan),
                                 problem.in_place ? kAtomicElementsOfOneLaunch : 0,
                                 kAtomicMaxElementsOfFewSlots);
  }
  const ScatterIndex& index = problem.index;
  if (elements < kAtomicMaxElements) return true;
  if (problem.width > kAtomicMaxNarrowWidth)
    return index.updates() * kAtomicMinWideKeysPerUpdate < index.keys();
  return index.updates() <
         index.keys() * (problem.width == 1 ? kAtomicMaxScalarsPerKey : kAtomicMaxNarrowRowsPerKey);
}

}  // namespace

MaybePlanned<AtomicPlan> plan_atomic(const ScatterProblem& problem, DeviceLimits limits,
                                     When when) {
  const Rows& out = problem.out;
  const int64_t last_offset =
      (problem.index.keys() - 1) * out.row_stride + (problem.width - 1) * out.column_stride;
  if (reduction_needed(problem) != needs::kPlainIntegerSum || !has_near_rows(problem) ||
      last_offset >= UINT32_MAX) {
    return std::nullopt;
  }
  if (when == When::Fastest && !atomics_pay(problem, limits)) return std::nullopt;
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
  scratch.add(blocks * kInt32Bytes);
  const AtomicPlan plan{.blocks = static_cast<int>(blocks),
                        .strip_width = static_cast<int>(strip_width),
                        .block_rows = static_cast<int>(block_rows),
                        .strips = static_cast<uint32_t>(strips),
                        .batches = static_cast<uint32_t>(batches),
                        .by_columns = by_columns};
  return {{plan, 1 + copy_launches(problem), scratch.bytes()}};
}

}  // namespace torchops
