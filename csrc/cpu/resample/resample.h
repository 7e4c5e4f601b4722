#pragma once

#include "core/problem/resample.h"

namespace torchops::cpu {

// Writes every element of problem.result. Not for Selected terms, which the CPU scatters.
void run_resample(const resample::Problem& problem);

}  // namespace torchops::cpu
