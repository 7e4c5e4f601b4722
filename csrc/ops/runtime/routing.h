// Lets tests and torchops.explain steer and watch the planners.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/problem/plan.h"

namespace torchops::ops {

// The strategy that planners use wherever it can run; empty for their own choice. It holds for
// the whole process, so that it reaches autograd's threads.
std::string_view forced_strategy();
void force_strategy(const std::string& name);

// How many calls have run each strategy while any was forced.
std::map<std::string_view, int64_t> forced_runs();

// Operators call this once they have a plan. If it returns true, the call is only being
// explained and must return without running a kernel or drawing from a generator. Otherwise
// the plan counts as run.
bool explain_only(const PlanSummary& plan);

// Between these, on this thread, explain_only() is true. Launches and scratch add up over the
// plans that it sees; the strategy is the last one's.
void begin_explaining();
std::optional<PlanSummary> end_explaining();

}  // namespace torchops::ops
