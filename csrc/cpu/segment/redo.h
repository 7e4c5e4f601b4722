#pragma once

#include <span>

#include "cpu/segment/terms.h"

namespace torchops::cpu {

// Writes the exact floating-point sums or means, of type T, of some elements of one key. They are
// numbered as in a contiguous target, and ascend. Consumes `elements`. Call it inside parallel_for.
template <typename T, typename Terms>
void redo_group(const ScatterProblem& problem, const Terms& terms, int64_t key, Range places,
                std::span<int64_t> elements, int workers, bool only_fixed_point);

}  // namespace torchops::cpu
