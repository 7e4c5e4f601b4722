#include "cuda/common/grid_stride.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/group/find_group.cuh"
#include "cuda/group/offsets.h"

namespace torchops::cuda {
namespace {

__global__ void copy_offsets(OffsetsProblem problem, int32_t* flag, FaultRecord* record) {
  for (int64_t i = first_thread(); i < problem.rows * problem.length; i += all_threads()) {
    IndexFault fault;
    if (!problem.check(i, fault) && atomicExch(flag, 1) == 0) report_fault(record, fault);
  }
  for (int64_t group = first_thread(); group <= problem.groups(); group += all_threads()) {
    problem.write(problem.offsets, group, problem.start_of(group));
  }
}

__global__ void find_keys(OffsetsProblem problem, const int32_t* flag) {
  const IntArray offsets{problem.offsets, problem.wide};
  const bool failed = *flag != 0;
  for (int64_t update = first_thread(); update < problem.updates(); update += all_threads()) {
    problem.write(problem.keys, update,
                  failed ? -1 : find_group(offsets, problem.groups(), update));
  }
}

}  // namespace

void group_offsets(const OffsetsProblem& problem, int32_t* flag, const Context& context) {
  launch<copy_offsets>(context, grid_for(problem.rows * problem.length + 1), problem, flag,
                       context.fault);
  if (problem.updates() > 0) launch<find_keys>(context, grid_for(problem.updates()), problem, flag);
}

}  // namespace torchops::cuda
