#include "core/problem/match_terms.h"
#include "cuda/segment/term_kernel.cuh"

namespace torchops::cuda {

template struct TermKernel<MatchTerms<Half>>;
template struct TermKernel<MatchTerms<BFloat16>>;
template struct TermKernel<MatchTerms<float>>;
template struct TermKernel<MatchTerms<double>>;

}  // namespace torchops::cuda
