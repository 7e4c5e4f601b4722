// Plans planes.cu.
#pragma once

#include "cuda/scatter/planning.h"

namespace torchops {

namespace geometry {

inline constexpr int kPlanesThreads = 1024;
inline constexpr int kBitRangeBytes = 16;
// Nine digits of 32 bits cover float32; two more planes count special terms, and one the updates.
inline constexpr int kMaxPlanes = 12;

}  // namespace geometry

struct PlanesPlan {
  int blocks;
  int digit_bits;  // of a term in one word; the rest is headroom for the sum
  uint32_t pitch;  // words in a row of a plane
  uint32_t words;  // at the start of the scratch; room for a row of kMaxPlanes planes at least
  int64_t misfits_at;
};

MaybePlanned<PlanesPlan> plan_planes(const ScatterProblem& problem, DeviceLimits limits, When when);

namespace cuda {

void run(const ScatterJob& job, const PlanesPlan& plan, Scratch scratch, const Context& context);

}  // namespace cuda
}  // namespace torchops
