// A counting sort by one block for each end. The offsets serve as its counters.
#include <cub/block/block_scan.cuh>

#include "cuda/common/launch.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/group/small_graph.h"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 1024;

// Both blocks check both ends, so that they agree without waiting for each other.
__device__ bool has_bad_node(const SmallGraph& graph, FaultRecord* record) {
  __shared__ int reported;
  if (threadIdx.x == 0) reported = 0;
  __syncthreads();
  bool is_bad = false;
  for (const EdgeEnds& ends : graph.ends) {
    int bad_edge = -1;
#pragma unroll 4
    for (int edge = threadIdx.x; edge < graph.edges; edge += kThreads) {
      const int64_t node = ends.nodes[edge * ends.stride];
      if (node < 0 || node >= ends.size) bad_edge = edge;
    }
    if (bad_edge < 0) continue;
    is_bad = true;
    if (blockIdx.x == 0 && atomicExch(&reported, 1) == 0) {
      report_fault(record, {graph.op, FaultKind::Index, ends.nodes[bad_edge * ends.stride],
                            bad_edge, 0, ends.size});
    }
  }
  return __syncthreads_or(is_bad);
}

// Replaces each count by the sum of those before it.
__device__ void scan_counts(int32_t* counts, int size) {
  using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int32_t carried = 0;
  for (int first = 0; first < size; first += kThreads) {
    const int i = first + threadIdx.x;
    int32_t before;
    int32_t total;
    Scan(storage).ExclusiveSum(i < size ? counts[i] : 0, before, total);
    if (i < size) counts[i] = carried + before;
    carried += total;
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads)
    group_ends(const __grid_constant__ SmallGraph graph, FaultRecord* record) {
  const EdgeEnds& ends = graph.ends[blockIdx.x];
  for (int i = threadIdx.x; i <= ends.size; i += kThreads) ends.offsets[i] = 0;
  const bool failed = has_bad_node(graph, record);
  if (blockIdx.x == 0 && threadIdx.x == 0) *graph.flag = failed;
  if (failed) {
    for (int edge = threadIdx.x; edge < graph.edges; edge += kThreads) {
      ends.keys[edge] = -1;
      ends.order[edge] = edge;
    }
    return;
  }
  // A group's counter goes from its start to its end, which is the next group's offset.
  int32_t* counters = ends.offsets + 1;
  for (int edge = threadIdx.x; edge < graph.edges; edge += kThreads) {
    const auto key = static_cast<int32_t>(ends.nodes[edge * ends.stride]);
    ends.keys[edge] = key;
    atomicAdd(counters + key, 1);
  }
  __syncthreads();
  scan_counts(counters, ends.size);
  for (int edge = threadIdx.x; edge < graph.edges; edge += kThreads) {
    ends.order[atomicAdd(counters + ends.keys[edge], 1)] = edge;
  }
}

}  // namespace

void group_small_graph(const SmallGraph& graph, const Context& context) {
  launch<group_ends>(context, {dim3(2), kThreads}, graph, context.fault);
}

}  // namespace torchops::cuda
