#include "cpu/group/offsets.h"

#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {

std::optional<IndexFault> group_offsets(const OffsetsProblem& problem) {
  IndexFault fault{};
  for (int64_t position = 0; position < problem.rows * problem.length; ++position) {
    if (!problem.check(position, fault)) return fault;
  }
  const int64_t groups = problem.groups();
  const int64_t average = ceil_div(problem.updates() + 1, groups + 1);
  parallel_for(groups, ceil_div(thresholds::kCpuScatterElementsPerThread, average),
               [&](int64_t begin, int64_t end) {
                 int64_t update = problem.start_of(begin);
                 for (int64_t group = begin; group < end; ++group) {
                   problem.write(problem.offsets, group, update);
                   const int64_t next = problem.start_of(group + 1);
                   for (; update < next; ++update) problem.write(problem.keys, update, group);
                 }
               });
  problem.write(problem.offsets, groups, problem.updates());
  return std::nullopt;
}

}  // namespace torchops::cpu
