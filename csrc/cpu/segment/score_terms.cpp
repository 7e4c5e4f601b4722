#include "core/problem/score_terms.h"
#include "cpu/segment/term_kernel.h"

namespace torchops::cpu {

template struct TermKernel<ScoreTerms<Half, Half>>;
template struct TermKernel<ScoreTerms<Half, float>>;
template struct TermKernel<ScoreTerms<BFloat16, BFloat16>>;
template struct TermKernel<ScoreTerms<BFloat16, float>>;
template struct TermKernel<ScoreTerms<float, float>>;
template struct TermKernel<ScoreTerms<double, double>>;

}  // namespace torchops::cpu
