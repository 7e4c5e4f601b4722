// The CPU kernels of the losses. Each returns the first bad label that it meets.
#pragma once

#include <optional>

#include "core/problem/ctc_loss.h"
#include "core/problem/nll_loss.h"

namespace torchops::cpu {

// Sums all samples, and ends in NllProblem::finish.
[[nodiscard]] std::optional<IndexFault> sum_nll(const NllProblem& problem);

// Calls NllProblem::write_sample for all samples.
[[nodiscard]] std::optional<IndexFault> write_nll_samples(const NllProblem& problem);

void ctc_posteriors(const CtcProblem& problem);

}  // namespace torchops::cpu
