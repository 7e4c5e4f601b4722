#pragma once

#include <optional>

#include "core/problem/index_keys.h"

namespace torchops::cpu {

// Returns the bad index of the earliest update that has one.
[[nodiscard]] std::optional<IndexFault> index_keys(const IndexKeysProblem& problem);

}  // namespace torchops::cpu
