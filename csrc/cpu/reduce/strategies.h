// The names in the table of plan.cpp.
#pragma once

#include "core/problem/strategy.h"

namespace torchops::cpu {

StrategyList reduce_strategies();

}  // namespace torchops::cpu
