// The CUDA kernels of the losses. None allocates or waits on the stream. A bad label goes to
// context.fault.
#pragma once

#include "core/problem/ctc_loss.h"
#include "core/problem/nll_loss.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

int64_t nll_scratch_bytes(const NllProblem& problem, const Context& context);

// Sums all samples, and ends in NllProblem::finish.
void sum_nll(const NllProblem& problem, void* scratch, const Context& context);

// Calls NllProblem::write_sample for all samples, of which there is at least one.
void write_nll_samples(const NllProblem& problem, const Context& context);

void ctc_posteriors(const CtcProblem& problem, const Context& context);

}  // namespace torchops::cuda
