// The kernels of core/problem/scatter_pass.h.
//
// Chosen when a strategy's scratch cannot be allocated. Never waits on the stream.
#include "core/problem/scatter_pass.h"
#include "cuda/common/for_each.cuh"

namespace torchops::cuda {

template void for_each(const PassItems<SumsInPasses<Half>>&, int64_t, const Context&);
template void for_each(const PassItems<SumsInPasses<BFloat16>>&, int64_t, const Context&);
template void for_each(const PassItems<SumsInPasses<float>>&, int64_t, const Context&);
template void for_each(const PassItems<SumsInPasses<double>>&, int64_t, const Context&);

template void for_each(const PassItems<BitsInPasses<uint8_t>>&, int64_t, const Context&);
template void for_each(const PassItems<BitsInPasses<uint16_t>>&, int64_t, const Context&);
template void for_each(const PassItems<BitsInPasses<uint32_t>>&, int64_t, const Context&);
template void for_each(const PassItems<BitsInPasses<uint64_t>>&, int64_t, const Context&);

template <typename T>
using ProductItems = PassItems<ProductsInPasses<T>>;

template void for_each(const ProductItems<uint8_t>&, int64_t, const Context&);
template void for_each(const ProductItems<uint16_t>&, int64_t, const Context&);
template void for_each(const ProductItems<uint32_t>&, int64_t, const Context&);
template void for_each(const ProductItems<uint64_t>&, int64_t, const Context&);
template void for_each(const ProductItems<Half>&, int64_t, const Context&);
template void for_each(const ProductItems<BFloat16>&, int64_t, const Context&);
template void for_each(const ProductItems<float>&, int64_t, const Context&);
template void for_each(const ProductItems<double>&, int64_t, const Context&);
template void for_each(const ProductItems<Complex<Half>>&, int64_t, const Context&);
template void for_each(const ProductItems<Complex<float>>&, int64_t, const Context&);
template void for_each(const ProductItems<Complex<double>>&, int64_t, const Context&);

}  // namespace torchops::cuda
