#pragma once

#include "core/problem/grid_sampler.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// Fills `cells`, whose bounds start as zero.
void group_by_cell(const GridSampleProblem& problem, sample::Cells cells, void* scan_scratch,
                   size_t scan_bytes, const Context& context);

}  // namespace torchops::cuda
