#pragma once

#include "core/problem/rescale.h"

namespace torchops::cpu {

void rescale(const RescaleProblem& problem);

}  // namespace torchops::cpu
