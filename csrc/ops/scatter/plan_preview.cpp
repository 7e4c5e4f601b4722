// Shows the CUDA scatter planner's choice for any device, so that routes are tested without a GPU.
#include "cuda/scatter/geometry.h"
#include "cuda/scatter/plan.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

// The blocks that must be resident at once, and the threads of each.
std::pair<int64_t, int64_t> cooperative_grid(const ScatterPlan& plan) {
  if (const auto* atomic = std::get_if<AtomicPlan>(&plan.strategy)) {
    return {atomic->blocks, geometry::kAtomicThreads};
  }
  if (const auto* planes = std::get_if<PlanesPlan>(&plan.strategy)) {
    return {planes->blocks, geometry::kPlanesThreads};
  }
  if (const auto* binned = std::get_if<BinnedPlan>(&plan.strategy)) {
    return {binned->blocks, geometry::kTableThreads};
  }
  const auto* counted = std::get_if<CountedPlan>(&plan.strategy);
  if (counted == nullptr || counted->block_entries > 0) return {0, 0};
  return {counted->blocks, counted->threads};
}

// The strategy, its scratch, the shared memory of its table, and its cooperative grid.
std::tuple<std::string, int64_t, int64_t, int64_t, int64_t> preview_scatter_plan(
    at::IntArrayRef shape, at::ScalarType dtype, bool mean, bool in_place, at::IntArrayRef device) {
  TORCH_CHECK(shape.size() == 4 && device.size() == 3 && std::ranges::min(shape) > 0 &&
                  std::ranges::min(device) > 0 && !at::isComplexType(dtype),
              "expected positive (outer, length, slots, width) of a real type, and positive "
              "(multiprocessors, threads for each, shared bytes)");
  ScatterProblem problem;
  problem.dtype = dtype_of("_preview_scatter_plan", dtype);
  problem.reduce = mean ? ScatterReduce::Mean : ScatterReduce::Sum;
  problem.in_place = in_place;
  problem.index.outer = shape[0];
  problem.index.length = shape[1];
  problem.index.slots = shape[2];
  problem.width = shape[3];
  problem.src = problem.self = problem.out = {.row_stride = problem.width};
  const DeviceLimits limits{static_cast<int>(device[0]), static_cast<int>(device[1]),
                            static_cast<int>(device[2])};
  const ScatterPlan plan = plan_scatter(problem, limits, forced_strategy());
  const int shared_bytes =
      plan.shared_bytes ? *plan.shared_bytes + geometry::kReservedSharedBytes : 0;
  const auto [blocks, threads] = cooperative_grid(plan);
  return {std::string(plan.summary.strategy), plan.summary.scratch_bytes, shared_bytes, blocks,
          threads};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def(
      "_preview_scatter_plan(int[] shape, ScalarType dtype, bool mean, bool in_place, "
      "int[] device) -> (str, int, int, int, int)",
      &preview_scatter_plan);
}

}  // namespace torchops::ops
