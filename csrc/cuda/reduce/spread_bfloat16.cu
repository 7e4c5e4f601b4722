#include "cuda/reduce/spread.cuh"

namespace torchops::cuda {

template void reduce_spread<BFloat16>(const ReduceJob&, ReduceKernel, const Context&);

}  // namespace torchops::cuda
