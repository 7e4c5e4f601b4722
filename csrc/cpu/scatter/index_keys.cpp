#include "cpu/scatter/index_keys.h"

#include <mutex>

#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {

std::optional<IndexFault> index_keys(const IndexKeysProblem& problem) {
  std::mutex mutex;
  std::optional<IndexFault> earliest;
  int64_t earliest_begin = problem.updates;
  parallel_for(problem.updates, thresholds::kElementwiseGrain, [&](int64_t begin, int64_t end) {
    const IndexKeysProblem local = problem;  // which the stores to the keys cannot alias
    std::optional<IndexFault> first;
    for (int64_t u = begin; u < end && !first; ++u) {
      local.write_key(u, [&](const IndexFault& fault) { first = first.value_or(fault); });
    }
    const std::scoped_lock lock(mutex);
    if (first && begin < earliest_begin) {
      earliest = first;
      earliest_begin = begin;
    }
  });
  return earliest;
}

}  // namespace torchops::cpu
