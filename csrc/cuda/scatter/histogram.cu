#include "core/problem/histogram.h"
#include "cuda/common/for_each.cuh"

namespace torchops::cuda {

template void for_each(const FindBins&, int64_t, const Context&);
template void for_each(const RoundCounts&, int64_t, const Context&);

}  // namespace torchops::cuda
