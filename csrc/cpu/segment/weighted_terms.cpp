#include "core/problem/weighted_terms.h"
#include "cpu/segment/term_kernel.h"

namespace torchops::cpu {

template struct TermKernel<WeightedTerms<Half>>;
template struct TermKernel<WeightedTerms<BFloat16>>;
template struct TermKernel<WeightedTerms<float>>;
template struct TermKernel<WeightedTerms<double>>;

}  // namespace torchops::cpu
