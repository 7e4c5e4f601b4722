// The planner of each CUDA scatter strategy. One returns nothing if it cannot run the problem.
#pragma once

#include <optional>

#include "cuda/scatter/plan.h"

namespace torchops {

// Hands out aligned pieces of one scratch allocation.
class ScratchLayout {
 public:
  static constexpr int64_t kAlignment = 256;

  // Returns the offset of the piece.
  int64_t add(int64_t bytes) {
    const int64_t offset = bytes_;
    bytes_ += round_up(bytes, kAlignment);
    return offset;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

// Deals `width` cells of every key out to about `tiles` tiles.
ChunkPlan plan_chunks(const ScatterProblem& problem, int width, bool holds_numbers, int64_t tiles,
                      DeviceLimits limits);
void add_chunk_scratch(const ScatterProblem& problem, ChunkPlan& plan, ScratchLayout& scratch);

// Whether the row stride of src, in bytes, fits the 32 bits of ScatterJob::load.
inline bool has_near_rows(const ScatterProblem& problem) {
  return problem.src.row_stride <= INT32_MAX / size_of(problem.dtype);
}

// What a table needs for each output; 0 if none can run the problem.
int64_t cell_bytes(const ScatterProblem& problem);

std::optional<ScatterPlan> plan_table(const ScatterProblem& problem, DeviceLimits limits);
std::optional<ScatterPlan> plan_owned(const ScatterProblem& problem, DeviceLimits limits);
std::optional<ScatterPlan> plan_partition(const ScatterProblem& problem, DeviceLimits limits);
std::optional<ScatterPlan> plan_slabs(const ScatterProblem& problem, DeviceLimits limits);
std::optional<ScatterPlan> plan_atomic(const ScatterProblem& problem, DeviceLimits limits);
std::optional<ScatterPlan> plan_counted(const ScatterProblem& problem, DeviceLimits limits);
std::optional<ScatterPlan> plan_binned(const ScatterProblem& problem, DeviceLimits limits);
ScatterPlan plan_sorted(const ScatterProblem& problem, DeviceLimits limits);
ScatterPlan plan_grouped(const ScatterProblem& problem, DeviceLimits limits);

// The best of `counted`, `binned` and `sorted`, which unlike the tables read source rows and
// weights.
// `forced` counts only if it names one of them.
ScatterPlan plan_by_grouping(const ScatterProblem& problem, DeviceLimits limits,
                             std::string_view forced);

}  // namespace torchops
