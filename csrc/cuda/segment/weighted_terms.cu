#include "core/problem/weighted_terms.h"
#include "cuda/segment/term_kernel.cuh"

namespace torchops::cuda {

template struct TermKernel<WeightedTerms<Half>>;
template struct TermKernel<WeightedTerms<BFloat16>>;
template struct TermKernel<WeightedTerms<float>>;
template struct TermKernel<WeightedTerms<double>>;

}  // namespace torchops::cuda
