#pragma once

#include "core/problem/dot_rows.h"

namespace torchops::cpu {

void dot_rows(const DotProblem& problem);

}  // namespace torchops::cpu
