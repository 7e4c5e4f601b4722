#pragma once

#include "core/problem/scan.h"

namespace torchops::cpu {

void scan(const ScanProblem& problem);

}  // namespace torchops::cpu
