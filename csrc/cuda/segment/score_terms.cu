#include "core/problem/score_terms.h"
#include "cuda/segment/term_kernel.cuh"

namespace torchops::cuda {

template struct TermKernel<ScoreTerms<Half>>;
template struct TermKernel<ScoreTerms<BFloat16>>;
template struct TermKernel<ScoreTerms<float>>;
template struct TermKernel<ScoreTerms<double>>;

}  // namespace torchops::cuda
