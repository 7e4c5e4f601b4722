// Plans scalar_groups.cu.
#pragma once

#include "cuda/segment/plan.h"

namespace torchops {

// Whether the short groups of a problem that brings its groups are summed a warp at a time.
bool sums_scalars_by_warp(const ScatterProblem& problem, const SegmentPlan& plan);

namespace cuda {

struct Segments;

// Writes the results of the short groups. Checks their source rows if job.source_limit says so.
void sum_scalar_groups(const ScatterJob& job, const Segments& segments, const Context& context);

}  // namespace cuda
}  // namespace torchops
