// Stable grouping by key. A partition by the keys' leading bits comes first, so that each thread
// then sorts buckets of its own, within its cache.
#include <algorithm>
#include <tuple>

#include "core/problem/scatter_needs.h"
#include "core/problem/thresholds.h"
#include "cpu/scatter/key_reader.h"
#include "cpu/scatter/scatter.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {
namespace {

template <typename Int>
struct Entry {
  Int key, update;
};

template <typename Int>
Buffer<Entry<Int>> distribute_entries(Partition& partition, int64_t updates) {
  const Buffer<Entry<Int>> entries(updates);
  partition.distribute([data = entries.data()](int64_t place, int64_t key, int64_t update) {
    data[place] = {static_cast<Int>(key), static_cast<Int>(update)};
  });
  return entries;
}

// Few updates get few buckets, so that a small call stays small.
int shift_for_buckets(const ScatterIndex& index, int64_t updates_per_bucket, int64_t most) {
  return Partition::shift_for(index.keys(),
                              lesser(ceil_div(index.updates(), updates_per_bucket), most));
}

template <typename Int>
bool count_into(const ScatterIndex& index, int workers, Int* offsets, Int* order) {
  Partition partition(index, shift_for_buckets(index, 64, thresholds::kCpuPartitionBuckets),
                      workers);
  if (!partition.is_valid()) return false;
  const Buffer<Entry<Int>> buffer = distribute_entries<Int>(partition, index.updates());
  run_tasks(partition.buckets(), workers, [&, entries = buffer.data()](int64_t bucket, int) {
    const Range keys = partition.keys_of(bucket);
    const Range places = partition.places_of(bucket);
    std::fill(offsets + keys.begin, offsets + keys.end, Int{0});
    for (int64_t i = places.begin; i < places.end; ++i) ++offsets[entries[i].key];
    auto end = static_cast<Int>(places.begin);
    for (int64_t key = keys.begin; key < keys.end; ++key) offsets[key] = end += offsets[key];
    // Filling each group from its end leaves its offset at its start.
    for (int64_t i = places.end - 1; i >= places.begin; --i) {
      order[--offsets[entries[i].key]] = entries[i].update;
    }
  });
  offsets[index.keys()] = static_cast<Int>(index.updates());
  return true;
}

}  // namespace

bool group_by_counting(const ScatterIndex& index, int workers, void* offsets, void* order) {
  if (needs_wide_groups(index)) {
    return count_into(index, workers, static_cast<int64_t*>(offsets), static_cast<int64_t*>(order));
  }
  return count_into(index, workers, static_cast<int32_t*>(offsets), static_cast<int32_t*>(order));
}

bool group_by_sorting(const ScatterIndex& index, int workers, int64_t* offsets, int64_t* order,
                      int64_t* keys, int64_t& group_count) {
  // Comparisons cost more than the missed TLB entries of many buckets.
  Partition partition(index, shift_for_buckets(index, 4, 32 * thresholds::kCpuPartitionBuckets),
                      workers);
  if (!partition.is_valid()) return false;
  const Buffer<Entry<int64_t>> entries = distribute_entries<int64_t>(partition, index.updates());
  const int64_t tasks = lesser<int64_t>(partition.buckets(), 8 * int64_t{workers});
  run_tasks(tasks, workers, [&](int64_t task, int) {
    const Range buckets = share_of(partition.buckets(), tasks, task);
    for (int64_t bucket = buckets.begin; bucket < buckets.end; ++bucket) {
      const Range places = partition.places_of(bucket);
      std::sort(entries.data() + places.begin, entries.data() + places.end,
                [](const auto& a, const auto& b) {
                  return std::tie(a.key, a.update) < std::tie(b.key, b.update);
                });
    }
  });
  int64_t groups = 0;
  for (int64_t place = 0; place < index.updates(); ++place) {
    order[place] = entries[place].update;
    if (place > 0 && entries[place].key == entries[place - 1].key) continue;
    keys[groups] = entries[place].key;
    offsets[groups++] = place;
  }
  offsets[groups] = index.updates();
  group_count = groups;
  return true;
}

void for_group_ranges(const GroupList& list, int workers, const std::function<void(Range)>& body) {
  // Finishing a group costs about as much as two updates.
  const auto cost_before = [&](int64_t group) {
    return list.groups.offsets[group] - list.groups.offsets[0] + 2 * group;
  };
  const auto first_group_from = [&](int64_t cost) {
    Range range{0, list.count};
    while (range.size() > 0) {
      const int64_t middle = range.begin + range.size() / 2;
      range =
          cost_before(middle) < cost ? Range{middle + 1, range.end} : Range{range.begin, middle};
    }
    return range.begin;
  };
  const int64_t tasks = workers == 1 ? 1 : 8 * int64_t{workers};
  run_tasks(tasks, workers, [&](int64_t task, int) {
    const Range costs = share_of(cost_before(list.count), tasks, task);
    body({first_group_from(costs.begin), first_group_from(costs.end)});
  });
}

std::optional<IndexFault> group_updates(const char* op, const ScatterIndex& index, void* offsets,
                                        void* order) {
  if (index.updates() == 0) {
    memset(offsets, 0, (index.keys() + 1) * (needs_wide_groups(index) ? 8 : 4));
    return std::nullopt;
  }
  const int workers = workers_for(index.updates() * thresholds::kCpuGroupingWork, thread_count());
  if (index.slots > 0 && group_by_counting(index, workers, offsets, order)) return std::nullopt;
  return check_index(op, index, 0);
}

}  // namespace torchops::cpu
