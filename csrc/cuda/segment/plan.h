// Plans the segment reduction, in which every grouping strategy ends.
#pragma once

#include "cuda/scatter/strategies.h"

namespace torchops {

// Whether a thread can move several columns with one instruction.
bool has_aligned_vectors(const ScatterProblem& problem);

// Takes the start of the scratch, and for its partials at least `min_partials_bytes`.
SegmentPlan plan_segments(const ScatterProblem& problem, DeviceLimits limits, bool sparse,
                          int64_t groups, ScratchLayout& scratch, int64_t min_partials_bytes = 0);

// With the copy of a new target, which a sparse segment reduction needs first.
int segment_launches(const ScatterProblem& problem, const SegmentPlan& plan);

}  // namespace torchops
