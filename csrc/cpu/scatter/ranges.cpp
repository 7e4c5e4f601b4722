// A target too large for one table is cut into ranges of keys. Each range is a scatter of its own,
// which one thread takes through one table.
#include <bit>

#include "core/problem/scatter_parts.h"
#include "core/problem/thresholds.h"
#include "cpu/scatter/key_reader.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/scatter.h"
#include "cpu/scatter/strategies.h"
#include "cpu/scatter/table.h"

namespace torchops::cpu {
namespace {

// Cutoffs. No measurement is recorded for them.

// Enough ranges to balance the threads; each further one is a stream for the copy to write.
constexpr int64_t kCpuRangesPerThread = 8;
// Short slices share a table up to this size, which fits the first-level cache.
constexpr int64_t kCpuSliceTableElements = 1 << 10;

// A copied update is its slot within its range, as an int32, and then its aligned row.
int64_t slot_bytes(const ScatterProblem& problem) { return greater(size_of(problem.dtype), 4); }

}  // namespace

int64_t range_record_bytes(const ScatterProblem& problem) {
  return slot_bytes(problem) + round_up(problem.width * size_of(problem.dtype), 4);
}

int64_t keys_per_slice_table(const ScatterProblem& problem, int workers) {
  const ScatterIndex& index = problem.index;
  const int64_t slice_keys = index.slots * index.inner;
  const int64_t fitting = kCpuSliceTableElements / (slice_keys * problem.width);
  return slice_keys * greater<int64_t>(lesser(fitting, index.outer / (4 * int64_t{workers})), 1);
}

bool scatter_slices(const ScatterProblem& problem, int workers) {
  const ScatterIndex& index = problem.index;
  if (problem.in_place && check_index(problem.op, index, 0)) return false;
  const int64_t slices = keys_per_slice_table(problem, workers) / (index.slots * index.inner);
  std::vector<Table> tables(workers);
  std::atomic<bool> in_range{true};
  run_tasks(ceil_div(index.outer, slices), workers, [&](int64_t task, int worker) {
    const ScatterProblem part = outer_rows(problem, task * slices, slices);
    if (!run_tables(part, {&tables[worker], 1})) in_range = false;
  });
  return in_range;
}

int64_t keys_per_partition_table(const ScatterProblem& problem, int workers) {
  const int64_t ranges = lesser(workers * kCpuRangesPerThread, thresholds::kCpuPartitionBuckets);
  const int shift = Partition::shift_for(problem.index.keys(), ranges);
  const auto fitting = static_cast<uint64_t>(kCpuRangeTableElements / problem.width);
  return lesser(int64_t{1} << shift, static_cast<int64_t>(std::bit_floor(fitting | 1)));
}

bool for_key_ranges(const ScatterProblem& problem, int shift, int workers,
                    const std::function<void(const ScatterProblem&, int64_t, int)>& body) {
  Partition partition(problem.index, shift, workers);
  if (!partition.is_valid()) return false;

  const int64_t record_bytes = range_record_bytes(problem);
  const Buffer<char> records(problem.index.updates() * record_bytes);
  const Rows slots{records.data(), record_bytes / 4, 1};
  const Rows copies{records.data() + slot_bytes(problem), record_bytes / size_of(problem.dtype), 1};
  visit_bits(problem.dtype, [&]<typename T>(T) {
    const auto distribute = [&](auto copy) {
      partition.distribute(
          [copy, record_bytes, data = records.data(), mask = (int64_t{1} << shift) - 1](
              int64_t place, int64_t key, int64_t update) {
            char* record = data + place * record_bytes;
            __builtin_prefetch(record + 64, 1);  // The processor follows only a few streams.
            *reinterpret_cast<int32_t*>(record) = static_cast<int32_t>(key & mask);
            copy(reinterpret_cast<T*>(record + greater<size_t>(sizeof(T), 4)), update);
          });
    };
    const Rows src = problem.src;
    if (problem.width == 1) {
      return distribute([src](T* row, int64_t update) { *row = *src.at<T>(update, 0); });
    }
    distribute([src, width = problem.width](T* row, int64_t update) {
      copy_row<T>(src, update, {row, 0, 1}, 0, width);
    });
  });

  run_tasks(partition.buckets(), workers, [&](int64_t bucket, int worker) {
    const Range keys = partition.keys_of(bucket);
    const Range places = partition.places_of(bucket);
    ScatterProblem part = target_from(problem, keys.begin);
    part.src = rows_from(copies, places.begin, problem.dtype);
    part.index = {.values = {slots.at<int32_t>(places.begin, 0), false},
                  .length = places.size(),
                  .length_stride = slots.row_stride,
                  .slots = keys.size()};
    body(part, keys.begin, worker);
  });
  return true;
}

bool scatter_partition(const ScatterProblem& problem, int workers) {
  std::vector<Table> tables(workers);
  return for_key_ranges(problem, bit_width(keys_per_partition_table(problem, workers)) - 1, workers,
                        [&](const ScatterProblem& part, int64_t, int worker) {
                          if (part.index.length == 0) return keep_rows(part, {0, part.index.slots});
                          run_tables(part, {&tables[worker], 1});
                        });
}

}  // namespace torchops::cpu
