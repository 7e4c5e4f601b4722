#include "cuda/common/report_fault.cuh"
#include "cuda/common/staged_launch.cuh"
#include "cuda/group/bags.h"
#include "cuda/group/find_group.cuh"
#include "cuda/segment/grouped.cuh"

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

// Bags often have one length, and a search waits for memory at each step.
template <typename Int>
__device__ __forceinline__ int64_t bag_at(const BagsProblem& problem, int64_t place) {
  const int64_t guess =
      lesser(place / greater<int64_t>(problem.id_count / problem.bags, 1), problem.bags - 1);
  const int64_t begin = bound_of<Int>(problem, guess), end = bound_of<Int>(problem, guess + 1);
  if (begin <= place && place < end) return guess;
  return find_group(static_cast<const Int*>(problem.offsets.data), problem.bags, place);
}

// For a whole grid. It has a barrier, after which the flag may be set.
template <typename Int>
__device__ __forceinline__ void read_bags(const BagsProblem& problem, FaultRecord* record,
                                          int thread, int threads) {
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
    static_cast<Int*>(problem.bag_of_id)[place] = static_cast<Int>(bag_at<Int>(problem, place));
  }
  wait_for_grid();  // so that the flag is clear
  if ((bad_bag < 0 && bad_place < 0) || atomicExch(problem.flag, 1) != 0) return;
  report_fault(record, bad_bag >= 0 ? offset_rule<Int>(problem, bad_bag)
                                    : IndexFault{problem.op, FaultKind::Index, ids[bad_place],
                                                 bad_place, 0, problem.rows});
}

template <typename Int>
__global__ __launch_bounds__(kBagThreads) void describe(const __grid_constant__ BagsProblem problem,
                                                        FaultRecord* record) {
  read_bags<Int>(problem, record, blockIdx.x * kBagThreads + threadIdx.x, gridDim.x * kBagThreads);
}

template <typename Int>
__global__ __launch_bounds__(kBagThreads) void describe_and_enlist(
    const __grid_constant__ BagsProblem problem, const __grid_constant__ Segments segments,
    FaultRecord* record) {
  const int thread = blockIdx.x * kBagThreads + threadIdx.x, threads = gridDim.x * kBagThreads;
  let_next_kernel_start();
  segments.clear_header(thread, threads);
  read_bags<Int>(problem, record, thread, threads);
  wait_for_grid();
  if (*problem.flag == 0) segments.enlist_long_groups(thread, threads);
}

// The launch cuts this down to the blocks that fit the device.
Grid grid_of(const BagsProblem& problem) {
  const int64_t blocks = ceil_div(greater(problem.id_count, problem.bags + 1), kBagThreads);
  return {dim3(lesser<int64_t>(blocks, INT32_MAX)), kBagThreads};
}

}  // namespace

void describe_bags(const BagsProblem& problem, const Context& context) {
  if (problem.ids.wide) {
    launch_together<describe<int64_t>>(context, grid_of(problem), problem, context.fault);
  } else {
    launch_together<describe<int32_t>>(context, grid_of(problem), problem, context.fault);
  }
}

void describe_and_reduce_bags(BagsProblem bags, const ScatterProblem& problem,
                              const SegmentPlan& plan, void* scratch, const Context& context) {
  ScatterJob job(problem, context);
  Segments segments(job, plan, Scratch(scratch));
  segments.list = GroupList::of_offsets(job.groups.offsets, {});
  job.prior_fault = bags.flag = &segments.header->fault;
  segments.starts_early = true;
  const Grid grid = grid_of(bags);
  if (bags.ids.wide) {
    launch_together<describe_and_enlist<int64_t>>(context, grid, bags, segments, context.fault);
  } else {
    launch_together<describe_and_enlist<int32_t>>(context, grid, bags, segments, context.fault);
  }
  reduce_enlisted_groups(job, segments, context);
}

}  // namespace torchops::cuda
