#include "core/problem/score_terms.h"
#include "cpu/segment/term_kernel.h"

namespace torchops::cpu {

template struct TermKernel<ScoreTerms<Half>>;
template struct TermKernel<ScoreTerms<BFloat16>>;
template struct TermKernel<ScoreTerms<float>>;
template struct TermKernel<ScoreTerms<double>>;

}  // namespace torchops::cpu
