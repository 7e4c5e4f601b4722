// Reads CSR offsets as groups.
#pragma once

#include <optional>

#include "core/problem/offsets.h"

namespace torchops::cpu {

// Returns the first bad offset instead of writing anything.
[[nodiscard]] std::optional<IndexFault> group_offsets(const OffsetsProblem& problem);

}  // namespace torchops::cpu
