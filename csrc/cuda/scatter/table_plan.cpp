#include "cuda/scatter/table_plan.h"

#include <algorithm>

#include "cuda/scatter/cell_size.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H100 with `./dev sweep --family scatter`.

// Each block clears and merges its own table; fewer elements than this do not repay that.
constexpr int64_t kTableMinBlockElements = 8192;
constexpr int64_t kTableMinBlockElementsPerCell = 4;
// A table is slow to merge, so it needs this many elements for each of its bytes.
constexpr int64_t kTableMinElementsPerByte = 2;

}  // namespace

MaybePlanned<TablePlan> plan_table(const ScatterProblem& problem, DeviceLimits limits, When when) {
  const std::optional<CellSize> cell = cell_size(problem);
  const int64_t keys = problem.index.keys();
  const int64_t width = problem.width;
  if (!cell || width > kWarp) return std::nullopt;
  const int64_t room_per_key = cell->capacity(limits) / keys;
  if (room_per_key < width) return std::nullopt;

  const int64_t block_elements =
      std::max(kTableMinBlockElements, kTableMinBlockElementsPerCell * keys * width);
  const int64_t blocks = std::clamp<int64_t>(problem.index.updates() * width / block_elements, 1,
                                             limits.multiprocessors);
  if (problem.index.updates() / blocks >= INT32_MAX / 2) return std::nullopt;  // a block's counts

  // A power of two divides the banks, so that each replica keeps to its own.
  const int64_t line_words = int64_t{1} << (bit_width(std::min<int64_t>(room_per_key, kWarp)) - 1);
  const int64_t key_words = std::max(line_words, width);
  const int64_t plane_words = round_up(keys * key_words, kWarp);

  ScratchLayout scratch;
  scratch.add(kMergingBytes + sizeof(int32_t));
  const int64_t totals_at = scratch.add(keys * width * cell->total_bytes());
  const TablePlan plan{.blocks = static_cast<int>(blocks),
                       .replicas = static_cast<int>(key_words / width),
                       .key_words = static_cast<int>(key_words),
                       .plane_words = static_cast<int>(plane_words),
                       .shared_bytes = static_cast<int>(plane_words * cell->bytes()),
                       .totals_at = totals_at,
                       .cleared_bytes = scratch.bytes()};
  if (when == When::Fastest &&
      elements_of(problem) < kTableMinElementsPerByte * bytes_of_one_replica(plan)) {
    return std::nullopt;
  }
  return {{plan, 2, scratch.bytes(), plan.shared_bytes}};
}

}  // namespace torchops
