// Groups a grid's points by cell with a counting sort: count, scan, place.
#include <cub/device/device_scan.cuh>

#include "cuda/common/grid_stride.cuh"
#include "cuda/sample/cells.cuh"

namespace torchops::cuda {
namespace {

// Advances each cell's cursor by its number of points, and puts them in `points` unless it is null.
template <typename Sampler>
__global__ __launch_bounds__(kStrideThreads) void claim_places(
    const __grid_constant__ Sampler sampler, int* cursors, int* points) {
  const GridSampleProblem& problem = sampler.problem;
  const unsigned i = blockIdx.x * kStrideThreads + threadIdx.x;
  const int image = i / problem.points;
  const int point = i - image * problem.points;
  int cell = image < problem.images ? sampler.cell_of(sampler.point_at(image, point)) : -1;
  if (cell >= 0) cell += image * problem.pixels;

  // One atomic for each cell in a warp, or a grid that falls on one pixel would be slow.
  const unsigned peers = __match_any_sync(kAllLanes, cell);
  const int lane = threadIdx.x % kWarp;
  const int rank = __popc(peers & ((1U << lane) - 1));
  const bool leads = rank == 0 && cell >= 0;
  if (points == nullptr) {
    if (leads) atomicAdd(cursors + cell, __popc(peers));
    return;
  }
  int first = leads ? atomicAdd(cursors + cell, __popc(peers)) : 0;
  first = __shfl_sync(kAllLanes, first, __ffs(peers) - 1);
  if (cell >= 0) points[first + rank] = point;
}

}  // namespace

void group_by_cell(const GridSampleProblem& problem, sample::Cells cells, void* scan_scratch,
                   size_t scan_bytes, const Context& context) {
  // A cursor starts at its cell's first place, and ends at the next cell's.
  int* const cursors = cells.bounds + 1;
  const auto claim = [&](int* points) {
    const auto blocks =
        static_cast<unsigned>(ceil_div(problem.images * problem.points, kStrideThreads));
    sample::visit_sampler<true>(problem, [&]<typename Sampler>(const Sampler& sampler) {
      launch<claim_places<Sampler>>(context, {blocks, kStrideThreads}, sampler, cursors, points);
    });
  };
  claim(nullptr);
  check(cub::DeviceScan::ExclusiveSum(scan_scratch, scan_bytes, cursors, cursors,
                                      static_cast<int>(problem.images * problem.pixels),
                                      context.stream));
  claim(cells.points);
}

}  // namespace torchops::cuda
