#include "cuda/scatter/planes_plan.h"

#include <algorithm>

#include "cuda/scatter/owned_plan.h"
#include "cuda/scatter/partition_plan.h"
#include "cuda/scatter/table_plan.h"

namespace torchops {
namespace {

using namespace geometry;

// Cutoffs, set on an H200 with `./dev sweep --family scatter`.

// Terms that need more planes than this take several passes, each for some of the keys.
constexpr int64_t kPlanesAtOnce = 4;
// Above this, the two planes of ordinary terms no longer stay in L2.
constexpr int64_t kPlanesMaxWords = 2 << 20;
// Every word is cleared and read.
constexpr int64_t kPlanesMaxWordsPerElement = 4;
// Atomics in global memory cost little to start, but much for each element. Between these sizes
// they beat the tables in shared memory, unless the updates are counted too.
constexpr int64_t kPlanesFirstMinElements = 1 << 14;
constexpr int64_t kPlanesFirstMaxElements = 2 << 20;
// They beat sorting up to these sizes. A narrow row's atomics travel together; a wider row is cheap
// to group.
constexpr int64_t kPlanesMaxScalars = 6 << 20;
constexpr int64_t kPlanesNarrowWidth = 8, kPlanesMaxNarrowElements = 16 << 20;
constexpr int64_t kPlanesMaxWidth = 40, kPlanesMaxWideElements = 2 << 20;
// On an H100, `partition` is quicker for more scalar slots than this.
constexpr int64_t kPlanesMaxScalarWords = 3 << 18;
// A full index too large for `partition` needs only a few of its rows in L2 at a time, if they have
// this many updates for each slot.
constexpr int64_t kPlanesMinRowUpdatesPerSlot = 4;

bool has_long_rows(const ScatterProblem& problem, DeviceLimits limits) {
  const ScatterIndex& index = problem.index;
  return problem.width == 1 && index.outer > 1 &&
         index.slots * index.inner <= kPlanesMaxScalarWords &&
         index.length >= kPlanesMinRowUpdatesPerSlot * index.slots &&
         !plan_partition(problem, limits, When::Possible);
}

bool planes_pay(const ScatterProblem& problem, int64_t plane_words, DeviceLimits limits) {
  const int64_t elements = elements_of(problem);
  const int64_t most_elements = problem.width == 1                    ? kPlanesMaxScalars
                                : problem.width <= kPlanesNarrowWidth ? kPlanesMaxNarrowElements
                                                                      : kPlanesMaxWideElements;
  const int64_t most_words =
      problem.index.is_flat() && problem.width == 1 ? kPlanesMaxScalarWords : kPlanesMaxWords;
  const bool fits = problem.width <= kPlanesMaxWidth && elements <= most_elements &&
                    plane_words <= std::min(most_words, kPlanesMaxWordsPerElement * elements);
  if (!fits && !has_long_rows(problem, limits)) return false;
  const bool goes_first = fits && elements >= kPlanesFirstMinElements &&
                          elements <= kPlanesFirstMaxElements && !counts_updates(problem);
  return goes_first || !(plan_owned(problem, limits, When::Fastest) ||
                         plan_table(problem, limits, When::Fastest));
}

}  // namespace

MaybePlanned<PlanesPlan> plan_planes(const ScatterProblem& problem, DeviceLimits limits,
                                     When when) {
  const ScatterIndex& index = problem.index;
  // A row of three then lies in one 32-byte sector, which takes its atomics together.
  const int64_t pitch = problem.width == 3 ? 4 : problem.width;
  const int64_t plane_words = index.keys() * pitch;
  if (problem.dtype == DType::Float64 || !has_near_rows(problem) ||
      problem.width > kPlanesThreads || index.updates() > INT32_MAX ||
      plane_words > INT32_MAX / kPlanesAtOnce) {
    return std::nullopt;
  }
  if (when == When::Fastest && !planes_pay(problem, plane_words, limits)) return std::nullopt;

  const int64_t blocks =
      std::min<int64_t>(ceil_div(std::max(elements_of(problem), plane_words), kPlanesThreads),
                        limits.multiprocessors);
  const int64_t words = std::max(kPlanesAtOnce * plane_words, kMaxPlanes * pitch);
  ScratchLayout scratch;
  scratch.add(words * int64_t{sizeof(int64_t)});
  const PlanesPlan plan{.blocks = static_cast<int>(blocks),
                        .digit_bits = 63 - bit_width(index.length),
                        .pitch = static_cast<uint32_t>(pitch),
                        .words = static_cast<uint32_t>(words),
                        .misfits_at = scratch.add(kBitRangeBytes)};
  return {{plan, 1, scratch.bytes()}};
}

}  // namespace torchops
