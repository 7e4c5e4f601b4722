#include "cuda/group/counted_plan.h"

#include <algorithm>

#include "cuda/group/group_plan.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// Up to here one counting launch beats a sort; beyond, its random writes and hot counters cost
// more.
constexpr int64_t kCountedMaxUpdates = 1 << 19;
// Up to so many updates and groups, one block counts them sooner than several could agree.
constexpr int64_t kCountedMaxBlockItems = 5120;
// So few keys would make the counters hot, so each block first counts them in shared memory.
constexpr int64_t kCountedMaxLocalKeys = 8192;
// A call waits for its longest probe sequence, so a hash table is kept a sixth full while it stays
// in the cache, and emptier still while it is small.
constexpr int64_t kRoomyHashEntries = 1 << 20;
constexpr int64_t kRoomiestHashEntries = 1 << 16;

int64_t hash_entries_for(int64_t updates) {
  return std::max({updates * 5 / 2, std::min(updates * 6, kRoomyHashEntries),
                   std::min(updates * 16, kRoomiestHashEntries)});
}

}  // namespace

MaybePlanned<CountedPlan> plan_counted(const ScatterProblem& problem, DeviceLimits limits,
                                       When when) {
  const int64_t updates = problem.index.updates();
  if (when == When::Fastest && updates > kCountedMaxUpdates) return std::nullopt;
  const bool sparse = is_sparse(problem);
  const int64_t groups = sparse ? updates : problem.index.keys();
  if (std::max(updates, groups) >= INT32_MAX / 4) {
    return std::nullopt;
  }
  ScratchLayout scratch;
  CountedPlan plan{};
  // The ranks are finished with before the first partial is written, and the hash table before the
  // order, so each pair shares its memory.
  plan.segments =
      plan_segments(problem, limits, sparse, groups, scratch, updates * 2 * kInt32Bytes);
  plan.hash_entries = sparse ? static_cast<int>(hash_entries_for(updates)) : 0;
  plan.order_at = scratch.add(std::max<int64_t>(updates, plan.hash_entries) * kInt32Bytes);
  plan.keys_at =
      scratch.add(sparse ? groups * (needs_wide_groups(problem.index) ? 2 : 1) * kInt32Bytes : 0);
  plan.begin_at = scratch.add(groups * kInt32Bytes);
  plan.end_at = scratch.add(groups * kInt32Bytes);
  plan.counts_locally = !sparse && groups <= kCountedMaxLocalKeys;
  plan.shared_bytes = static_cast<int>(plan.counts_locally ? groups * kInt32Bytes : 0);
  // Small blocks spread a short call's waits on memory over more multiprocessors.
  const int64_t items = std::max(updates, groups);
  const bool two_fit =
      2 * (plan.shared_bytes + kReservedSharedBytes) <= limits.shared_bytes_per_block;
  const int64_t most_small_blocks = int64_t{two_fit ? 2 : 1} * limits.multiprocessors;
  const bool has_small_blocks =
      items > kCountThreads && items <= most_small_blocks * kFewCountThreads;
  plan.threads = has_small_blocks ? kFewCountThreads : kCountThreads;
  plan.blocks =
      static_cast<int>(std::min(ceil_div(items, plan.threads),
                                has_small_blocks ? most_small_blocks : limits.multiprocessors));

  const int64_t block_entries =
      sparse ? std::max(2 * updates, std::min<int64_t>(4 * updates, 4096)) : groups;
  const int64_t block_bytes = block_entries * (sparse ? 2 : 1) * kInt32Bytes;
  if (items <= kCountedMaxBlockItems && !needs_wide_groups(problem.index) &&
      block_bytes <= limits.shared_bytes_per_block - kReservedSharedBytes) {
    plan.block_entries = static_cast<int>(block_entries);
    plan.shared_bytes = static_cast<int>(block_bytes);
  }
  return {{plan, 1 + segment_launches(problem, plan.segments), scratch.bytes(), plan.shared_bytes}};
}

}  // namespace torchops
