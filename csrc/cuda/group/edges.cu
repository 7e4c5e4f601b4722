// A counting sort, with the offsets as its counters. A group's counter is the offset after its own:
// it first counts the group, then becomes its start, and ends at its end as the edges are placed.
#include <cub/block/block_scan.cuh>

#include "core/numeric/portable.h"
#include "cuda/common/report_fault.cuh"
#include "cuda/common/staged_launch.cuh"
#include "cuda/group/edges.h"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kItemsPerBlock = 4 * kThreads;

template <typename Body>
__device__ __forceinline__ void for_each_item(int count, Body body) {
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) body(i);
}

struct BlockSums {
  int32_t before, total;  // of the threads before this one, and of all
};

__device__ BlockSums sum_over_block(int32_t value) {
  using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  BlockSums sums;
  Scan(storage).ExclusiveSum(value, sums.before, sums.total);
  __syncthreads();
  return sums;
}

// The counters that this block scans.
struct CounterTile {
  int32_t* counters;
  int size;

  __device__ explicit CounterTile(const EdgeEnds& ends) {
    const int share = static_cast<int>(ceil_div(ends.size, gridDim.x));
    const int first = lesser<int>(blockIdx.x * share, ends.size);
    counters = ends.offsets + 1 + first;
    size = lesser(share, ends.size - first);
  }
};

__device__ int32_t sum_of(const int32_t* values, int count) {
  int32_t sum = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += values[i];
  return sum_over_block(sum).total;
}

__device__ void scan_tile(CounterTile tile, int32_t start) {
  for (int first = 0; first < tile.size; first += kThreads) {
    const int i = first + threadIdx.x;
    const BlockSums sums = sum_over_block(i < tile.size ? tile.counters[i] : 0);
    if (i < tile.size) tile.counters[i] = start + sums.before;
    start += sums.total;
  }
}

__global__ void __launch_bounds__(kThreads)
    count_and_place_edges(const __grid_constant__ EdgesProblem problem, int32_t* totals,
                          FaultRecord* record) {
  for (const EdgeEnds& ends : problem.ends) {
    for_each_item(ends.size + 1, [&](int i) { ends.offsets[i] = 0; });
  }
  for_each_item(1, [&](int) { *problem.flag = 0; });
  wait_for_grid();

  for (const EdgeEnds& ends : problem.ends) {
    for_each_item(problem.edges, [&](int edge) {
      const int64_t node = ends.nodes[edge * ends.stride];
      if (node >= 0 && node < ends.size) {
        ends.keys[edge] = static_cast<int32_t>(node);
        atomicAdd(ends.offsets + 1 + node, 1);
      } else if (atomicExch(problem.flag, 1) == 0) {
        report_fault(record, {problem.op, FaultKind::Index, node, edge, 0, ends.size});
      }
    });
  }
  wait_for_grid();

  if (*problem.flag != 0) {
    for (const EdgeEnds& ends : problem.ends) {
      for_each_item(problem.edges, [&](int edge) {
        ends.keys[edge] = -1;
        ends.order[edge] = edge;
      });
    }
    return;
  }
  for (int end = 0; end < 2; ++end) {
    const CounterTile tile(problem.ends[end]);
    const int32_t total = sum_of(tile.counters, tile.size);
    if (threadIdx.x == 0) totals[end * gridDim.x + blockIdx.x] = total;
  }
  wait_for_grid();

  for (int end = 0; end < 2; ++end) {
    scan_tile(CounterTile(problem.ends[end]), sum_of(totals + end * gridDim.x, blockIdx.x));
  }
  wait_for_grid();

  for (const EdgeEnds& ends : problem.ends) {
    for_each_item(problem.edges, [&](int edge) {
      ends.order[atomicAdd(ends.offsets + 1 + ends.keys[edge], 1)] = edge;
    });
  }
}

}  // namespace

void group_edges(const EdgesProblem& problem, void* scratch, const Context& context) {
  const int items = std::max({problem.edges, problem.ends[0].size, problem.ends[1].size, 1});
  const auto blocks =
      lesser<int64_t>(ceil_div(items, kItemsPerBlock), context.limits.multiprocessors);
  launch_together<count_and_place_edges>(context, {dim3(blocks), kThreads}, problem,
                                         static_cast<int32_t*>(scratch), context.fault);
}

}  // namespace torchops::cuda
