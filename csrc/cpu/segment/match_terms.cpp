#include "core/problem/match_terms.h"
#include "cpu/segment/term_kernel.h"

namespace torchops::cpu {

template struct TermKernel<MatchTerms<Half>>;
template struct TermKernel<MatchTerms<BFloat16>>;
template struct TermKernel<MatchTerms<float>>;
template struct TermKernel<MatchTerms<double>>;

}  // namespace torchops::cpu
