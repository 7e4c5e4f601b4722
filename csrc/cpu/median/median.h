#pragma once

#include "core/problem/median.h"

namespace torchops::cpu {

void median(const MedianProblem& problem);

}  // namespace torchops::cpu
