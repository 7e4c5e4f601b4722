#include "cuda/scatter/slabs_plan.h"

#include <algorithm>

#include "cuda/scatter/cell_size.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// More tiles for a slab would cut its chunks into spans of a few elements.
constexpr int64_t kSlabWaves = 2;
// A slab's tables take as long as sorting about this many elements.
constexpr int64_t kSlabMinElements = 1 << 20;

}  // namespace

MaybePlanned<SlabPlan> plan_slabs(const ScatterProblem& problem, DeviceLimits limits, When when) {
  const std::optional<CellSize> cell = cell_size(problem);
  const ScatterIndex& index = problem.index;
  if (!cell || index.outer == 1) return std::nullopt;
  if (when == When::Fastest && !partitioning_pays(problem)) return std::nullopt;
  const int64_t tile_cells = std::min<int64_t>(cell->capacity(limits), kMaxTileCells) - kWarp;
  const int64_t slab_cells =
      std::min<int64_t>(kSlabWaves * limits.multiprocessors, kMaxTiles) * tile_cells;
  const int64_t most_rows = std::clamp<int64_t>(
      slab_cells / (index.slots * index.inner * problem.width), 1, ceil_div(index.outer, 2));
  const int64_t slabs = ceil_div(index.outer, most_rows);

  ScatterProblem slab = problem;
  slab.index.outer = ceil_div(index.outer, slabs);
  if (when == When::Fastest &&
      (elements_of(slab) < kSlabMinElements || index.updates() < index.keys())) {
    return std::nullopt;
  }
  const auto each = plan_partition(slab, limits, When::Possible);
  if (!each) return std::nullopt;
  const SlabPlan plan{.slab = each->plan, .rows = slab.index.outer, .flag_at = each->scratch_bytes};
  // Setting the flag and checking the index come first.
  const auto launches = static_cast<int>(2 + slabs * each->launches);
  return {{plan, launches, plan.flag_at + ScratchLayout::kAlignment, each->shared_bytes}};
}

}  // namespace torchops
