#include "cuda/common/report_fault.cuh"
#include "cuda/common/staged_launch.cuh"
#include "cuda/group/bags.h"
#include "cuda/group/find_group.cuh"

namespace torchops::cuda {
namespace {

constexpr int kBagThreads = 1024;

template <typename Int>
__device__ __forceinline__ int64_t bound_of(const BagsProblem& problem, int64_t bag) {
  return bag < problem.bags ? static_cast<const Int*>(problem.offsets.data)[bag] : problem.id_count;
}

// What the bag's offset is held to, whether or not it is bad.
template <typename Int>
__device__ __forceinline__ IndexFault offset_rule(const BagsProblem& problem, int64_t bag) {
  const int64_t value = bound_of<Int>(problem, bag);
  if (bag == 0) return {problem.op, FaultKind::FirstOffset, value, 0, 0, 1};
  // A previous offset that is itself too large is the one to report.
  const int64_t previous = bound_of<Int>(problem, bag - 1);
  const int64_t lowest = previous > problem.id_count ? 0 : greater<int64_t>(previous, 0);
  return {problem.op, FaultKind::Offset, value, bag, lowest, problem.id_count + 1};
}

template <typename Int>
__global__ __launch_bounds__(kBagThreads) void read_bags(
    const __grid_constant__ BagsProblem problem, FaultRecord* record) {
  const int64_t thread = blockIdx.x * kBagThreads + threadIdx.x;
  const int64_t threads = gridDim.x * kBagThreads;
  const auto* ids = static_cast<const Int*>(problem.ids.data);
  if (thread == 0) *problem.flag = 0;
  int64_t bad_bag = -1, bad_place = -1;
  for (int64_t bag = thread; bag <= problem.bags; bag += threads) {
    const IndexFault rule = offset_rule<Int>(problem, bag);
    if (rule.value < rule.lowest || rule.value >= rule.limit) bad_bag = bag;
    static_cast<Int*>(problem.bounds)[bag] = static_cast<Int>(rule.value);
    if (bag < problem.size_count) {
      static_cast<Int*>(problem.sizes)[bag] =
          static_cast<Int>(bound_of<Int>(problem, bag + 1) - rule.value);
    }
  }
  for (int64_t place = thread; place < problem.id_count; place += threads) {
    if (ids[place] < 0 || ids[place] >= problem.rows) bad_place = place;
    static_cast<Int*>(problem.bag_of_id)[place] = static_cast<Int>(
        find_group(static_cast<const Int*>(problem.offsets.data), problem.bags, place));
  }
  wait_for_grid();  // so that the flag is clear
  if ((bad_bag < 0 && bad_place < 0) || atomicExch(problem.flag, 1) != 0) return;
  report_fault(record, bad_bag >= 0 ? offset_rule<Int>(problem, bad_bag)
                                    : IndexFault{problem.op, FaultKind::Index, ids[bad_place],
                                                 bad_place, 0, problem.rows});
}

}  // namespace

void describe_bags(const BagsProblem& problem, const Context& context) {
  // The launch cuts this down to the blocks that fit the device.
  const int64_t blocks = ceil_div(greater(problem.id_count, problem.bags + 1), kBagThreads);
  const Grid grid{dim3(lesser<int64_t>(blocks, INT32_MAX)), kBagThreads};
  if (problem.ids.wide) {
    launch_together<read_bags<int64_t>>(context, grid, problem, context.fault);
  } else {
    launch_together<read_bags<int32_t>>(context, grid, problem, context.fault);
  }
}

}  // namespace torchops::cuda
