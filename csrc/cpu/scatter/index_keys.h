#pragma once

#include <optional>

#include "core/problem/index_keys.h"
#include "core/problem/strided_scatter.h"

namespace torchops::cpu {

// Returns the bad index of the earliest update that has one.
[[nodiscard]] std::optional<IndexFault> index_keys(const IndexKeysProblem& problem);

[[nodiscard]] std::optional<IndexFault> row_addresses(const RowAddresses& addresses);

}  // namespace torchops::cpu
