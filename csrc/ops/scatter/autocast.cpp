// Under CUDA autocast PyTorch's scatter_add and index_put promote their arguments to the wider
// type. So do ours, or a float32 target would refuse the half-precision output of a layer.
#include <ATen/autocast_mode.h>

#include "ops/compat/autograd.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {
namespace {

// Calls call(self, updates) with both promoted.
template <typename Call>
at::Tensor with_promoted(const at::Tensor& self, const at::Tensor& updates, const Call& call) {
  namespace autocast = at::autocast;
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
  if (self.scalar_type() == updates.scalar_type()) return call(self, updates);
  const at::ScalarType type =
      autocast::promote_type(autocast::get_autocast_dtype(at::kCUDA), at::kCUDA, self, updates);
  return call(autocast::cached_cast(type, self), autocast::cached_cast(type, updates));
}

at::Tensor scatter_add_autocast(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                                const at::Tensor& src) {
  static const auto op = find_operator<decltype(scatter_add_autocast)>("detops::scatter_add");
  return with_promoted(self, src, [&](const at::Tensor& wide_self, const at::Tensor& wide_src) {
    return op.call(wide_self, dim, index, wide_src);
  });
}

at::Tensor index_put_autocast(const at::Tensor& self, const OptionalIndices& indices,
                              const at::Tensor& values, bool accumulate) {
  static const auto op = find_operator<decltype(index_put_autocast)>("detops::_index_put");
  return with_promoted(self, values, [&](const at::Tensor& wide_self, const at::Tensor& wide) {
    return op.call(wide_self, indices, wide, accumulate);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(detops, AutocastCUDA, m) {
  m.impl("scatter_add", TORCH_FN(scatter_add_autocast));
  m.impl("_index_put", TORCH_FN(index_put_autocast));
}

}  // namespace torchops::ops
