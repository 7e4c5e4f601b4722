// The CPU kernels for core/grouping_problem.h.
#pragma once

#include <optional>

#include "core/grouping_problem.h"

namespace torchops::cpu {

// Returns the first bad offset instead of writing anything.
[[nodiscard]] std::optional<IndexFault> group_offsets(const OffsetsProblem& problem);

void dot_rows(const DotProblem& problem);

}  // namespace torchops::cpu
