#include "cpu/scatter/key_reader.h"

#include <mutex>
#include <utility>

#include "core/problem/offsets.h"
#include "core/problem/thresholds.h"
#include "cpu/scatter/scatter.h"

namespace torchops::cpu {
namespace {

// keys[i] = values[i × stride] × scale + base + i × step, in wrapping arithmetic since a value may
// be anything. False if one is outside [lowest, limit).
template <typename Int>
TORCHOPS_VECTORIZED bool read_run(const Int* values, int64_t stride, int64_t count, int64_t lowest,
                                  int64_t limit, uint64_t scale, uint64_t base, uint64_t step,
                                  int64_t* __restrict keys) {
  const auto span = static_cast<uint64_t>(limit) - static_cast<uint64_t>(lowest);
  uint64_t outside = 0;
  const auto read = [&](int64_t apart, uint64_t factor, uint64_t added)
                        __attribute__((always_inline)) {
                          for (int64_t i = 0; i < count; ++i) {
                            const auto value = static_cast<uint64_t>(int64_t{values[i * apart]});
                            outside |= static_cast<uint64_t>(value - lowest >= span);
                            keys[i] = static_cast<int64_t>(value * factor + base + i * added);
                          }
                        };
  // Constants make the usual loops vectorize well. The copies of scalar updates have a stride of 2.
  if (scale != 1 || step != 0) {
    read(stride, scale, step);
  } else if (stride == 1) {
    read(1, 1, 0);
  } else if (stride == 2) {
    read(2, 1, 0);
  } else {
    read(stride, 1, 0);
  }
  return outside == 0;
}

struct Coordinates {
  int64_t outer, along, inner;

  Coordinates(const ScatterIndex& index, int64_t update)
      : outer(update / index.inner / index.length),
        along(update / index.inner % index.length),
        inner(update % index.inner) {}

  int64_t offset(const ScatterIndex& index) const {
    return outer * index.outer_stride + along * index.length_stride + inner * index.inner_stride;
  }
};

// Walks `range` in runs along the index's last dim that is longer than one.
bool read_keys_from(const ScatterIndex& index, Range range, int64_t lowest, int64_t* keys) {
  const bool along_inner = index.inner > 1;
  const int64_t stride = along_inner ? index.inner_stride : index.length_stride;
  Coordinates at(index, range.begin);
  for (int64_t left = range.size(); left > 0;) {
    const int64_t count =
        lesser(left, along_inner ? index.inner - at.inner : index.length - at.along);
    const auto read = [&](const auto* values) {
      return read_run(values + at.offset(index), stride, count, lowest, index.slots, index.inner,
                      at.outer * index.slots * index.inner + at.inner, along_inner ? 1 : 0, keys);
    };
    const bool in_range = index.values.wide ? read(static_cast<const int64_t*>(index.values.data))
                                            : read(static_cast<const int32_t*>(index.values.data));
    if (!in_range) return false;
    keys += count;
    left -= count;
    at.inner = 0;
    at.along += along_inner ? 1 : count;
    if (at.along == index.length) {
      at.along = 0;
      ++at.outer;
    }
  }
  return true;
}

// The lowest of the positions that find(range) returns, or `count`; it returns range.end for none.
int64_t find_first(int64_t count, const std::function<int64_t(Range)>& find) {
  std::mutex mutex;
  int64_t first = count;
  parallel_for(count, 2 * thresholds::kCpuScatterElementsPerThread,
               [&](int64_t begin, int64_t end) {
                 const int64_t found = find({begin, end});
                 if (found == end) return;
                 const std::scoped_lock lock(mutex);
                 first = lesser(first, found);
               });
  return first;
}

}  // namespace

bool read_keys(const ScatterIndex& index, Range range, int64_t* keys) {
  return read_keys_from(index, range, 0, keys);
}

Partition::Partition(const ScatterIndex& index, int shift, int workers)
    : index_(index),
      shift_(shift),
      workers_(workers),
      buckets_(((index.keys() - 1) >> shift) + 1),
      starts_(buckets_ + 1),
      cursors_(workers * (buckets_ + 8)) {
  std::atomic<bool> in_range{true};
  run_workers(workers, [&](int worker) {
    const auto count = [shift, counts = cursors_of(worker)](const int64_t* keys, Range block) {
      for (int64_t i = 0; i < block.size(); ++i) ++counts[keys[i] >> shift];
    };
    if (!for_key_blocks(index, share_of(index.updates(), workers, worker), count)) in_range = false;
  });
  is_valid_ = in_range;
  int64_t place = 0;
  for (int64_t bucket = 0; bucket < buckets_; ++bucket) {
    for (int worker = 0; worker < workers; ++worker) {
      place += std::exchange(cursors_of(worker)[bucket], place);
    }
    starts_[bucket + 1] = place;
  }
}

std::optional<IndexFault> check_index(const char* op, const ScatterIndex& index, int64_t lowest) {
  const int64_t position = find_first(index.updates(), [&](Range range) {
    int64_t keys[kKeyBlock];
    int64_t first = range.begin;
    for (const int64_t step : {kKeyBlock, int64_t{1}}) {
      while (first < range.end &&
             read_keys_from(index, {first, lesser(first + step, range.end)}, lowest, keys)) {
        first += step;
      }
    }
    return lesser(first, range.end);
  });
  if (position == index.updates()) return std::nullopt;
  const int64_t value = index.values[Coordinates(index, position).offset(index)];
  return IndexFault{op, FaultKind::Index, value, position, lowest, index.slots};
}

std::optional<IndexFault> check_offsets(const char* op, IntArray offsets, int64_t count,
                                        int64_t updates) {
  const int64_t position = find_first(count, [&](Range range) {
    int64_t i = range.begin;
    while (i < range.end && !is_bad_offset(offsets, i, updates)) ++i;
    return i;
  });
  if (position == count) return std::nullopt;
  return offset_fault(op, offsets, position, updates);
}

}  // namespace torchops::cpu
