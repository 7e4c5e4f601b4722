// Cuts the lines of a scan into chunks, and gives each chunk a team of threads.
#pragma once

#include "core/problem/plan.h"
#include "core/problem/scan.h"

namespace torchops {

// The neighbouring terms that a thread takes in each step of its team.
constexpr int scan_items(int element_bytes) { return element_bytes == 8 ? 4 : 8; }

struct ScanPlan {
  PlanSummary summary;
  int lane_bits;  // a team has 2^lane_bits threads, within one warp
  int64_t chunk_length, chunks;
  // If there are several chunks, the scratch starts with the exact total of each but the last, as
  // int64 of shape (lines, words, chunks - 1).
  int words;
  int64_t totals_bytes;
};

// `forced` may be "rows" or "columns", for a warp or a thread to each line, or either after
// "split_".
ScanPlan plan_scan(const ScanProblem& problem, DeviceLimits limits, std::string_view forced);

// The integer scan, in place, that turns the chunks' totals into the sums up to their ends.
ScanProblem scan_of_totals(const ScanProblem& problem, const ScanPlan& plan, void* totals);

}  // namespace torchops
