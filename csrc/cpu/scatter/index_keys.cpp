#include "cpu/scatter/index_keys.h"

#include <mutex>

#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {
namespace {

// Calls write(problem, u, on_fault) for each update, and returns the earliest fault.
template <typename Problem, typename Write>
std::optional<IndexFault> write_each(const Problem& problem, int64_t updates, const Write& write) {
  std::mutex mutex;
  std::optional<IndexFault> earliest;
  int64_t earliest_begin = updates;
  parallel_for(updates, thresholds::kElementwiseGrain, [&](int64_t begin, int64_t end) {
    const Problem local = problem;  // which the stores to the keys cannot alias
    std::optional<IndexFault> first;
    for (int64_t u = begin; u < end && !first; ++u) {
      write(local, u, [&](const IndexFault& fault) { first = first.value_or(fault); });
    }
    const std::scoped_lock lock(mutex);
    if (first && begin < earliest_begin) {
      earliest = first;
      earliest_begin = begin;
    }
  });
  return earliest;
}

}  // namespace

std::optional<IndexFault> index_keys(const IndexKeysProblem& problem) {
  return write_each(
      problem, problem.updates,
      [](const auto& keys, int64_t u, const auto& on_fault) { keys.write_key(u, on_fault); });
}

std::optional<IndexFault> row_addresses(const RowAddresses& addresses) {
  return write_each(
      addresses, addresses.scatter.updates,
      [](const auto& rows, int64_t u, const auto& on_fault) { rows.write(u, on_fault); });
}

}  // namespace torchops::cpu
