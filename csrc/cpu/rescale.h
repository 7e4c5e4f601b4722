#pragma once

#include "core/rescale.h"

namespace torchops::cpu {

void rescale(const RescaleProblem& problem);

}  // namespace torchops::cpu
