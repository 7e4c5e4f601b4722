// Ways to share work among a fixed number of threads.
#pragma once

#include <atomic>

#include "core/numeric/portable.h"
#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One of `parts` consecutive ranges that cover [0, count) and differ in size by at most one.
inline Range share_of(int64_t count, int64_t parts, int64_t part) {
  const auto start = [&](int64_t i) { return count / parts * i + lesser(i, count % parts); };
  return {start(part), start(part + 1)};
}

inline Range share_of(Range range, int64_t parts, int64_t part) {
  const Range share = share_of(range.size(), parts, part);
  return {range.begin + share.begin, range.begin + share.end};
}

// How many threads to use for `work`, counted in float32 terms of a sum. A parallel region wakes
// the whole pool, so once it is worth one, further threads cost little.
inline int workers_for(int64_t work, int available) {
  if (work < thresholds::kCpuParallelMinWork) return 1;
  return static_cast<int>(lesser<int64_t>(work / thresholds::kCpuWorkPerThread, available));
}

// Calls body(worker) for each worker, in parallel.
inline void run_workers(int workers, const std::function<void(int)>& body) {
  parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) body(static_cast<int>(worker));
  });
}

// Calls body(task, worker) for each task. A worker takes the next task when it is free, so tasks
// may differ in cost.
inline void run_tasks(int64_t tasks, int workers, const std::function<void(int64_t, int)>& body) {
  std::atomic<int64_t> next{0};
  run_workers(static_cast<int>(lesser<int64_t>(workers, tasks)), [&](int worker) {
    for (int64_t task = next++; task < tasks; task = next++) body(task, worker);
  });
}

}  // namespace torchops::cpu
