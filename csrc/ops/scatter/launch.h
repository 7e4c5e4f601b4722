#pragma once

#include "ops/scatter/scatter.h"

namespace torchops::ops {

// run_scatter() in place, for a flat index that has been checked. It neither reads nor writes a
// slot that gets no update, so such a row may overlap others, or belong to another tensor. Throws
// c10::OutOfMemoryError before it writes anything.
void run_scatter_on_touched_slots(const ScatterProblem& problem, at::Device device);

}  // namespace torchops::ops
