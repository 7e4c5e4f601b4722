// Turns a tensor's dims into the few axes of a ReduceProblem.
#pragma once

#include <span>

#include "core/problem/reduce.h"

namespace torchops {

// Sets the axes and counts of `problem`, whose reduction is set, from dims of positive size given
// innermost first. Reorders the dims. False if more than Axes::kMax of a kind remain.
bool fold_axes(std::span<Axis> kept, std::span<Axis> reduced, ReduceProblem& problem);

}  // namespace torchops
