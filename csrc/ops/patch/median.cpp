// Overrides of median and nanmedian with indices. Without them, the result has no order to depend
// on.
#include "cpu/median/median.h"

#include "cuda/median/median.h"
#include "ops/patch/patch.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/lines.h"

namespace torchops::ops::patch {
namespace {

// (self, dim, keepdim)
template <bool kSkipsNan>
Results serve_median(const Call& call) {
  at::Tensor self = call.tensor(0);
  const int64_t dim = at::maybe_wrap_dim(call[1].toInt(), self.dim());
  at::DimVector sizes(self.sizes());
  if (self.dim() > 0) {
    TORCH_CHECK_INDEX(sizes[dim] > 0, "median(): Expected reduction dim ", dim,
                      " to have non-zero size.");
    sizes[dim] = 1;
    if (!call[2].toBool()) sizes.erase(sizes.begin() + dim);
  }
  at::Tensor values = allocate_result(sizes, self.scalar_type(), self, call.out(0));
  at::Tensor positions = allocate_result(sizes, at::kLong, self, call.out(1));
  if (values.numel() == 0) return {std::move(values), std::move(positions)};

  const MedianProblem problem{fold_lines(self, dim), kSkipsNan, values.mutable_data_ptr(),
                              positions.mutable_data_ptr<int64_t>()};
  if (self.is_cpu()) {
    cpu::median(problem);
  } else {
    const CudaCall cuda_call(self.device());
    if constexpr (kWithCuda) cuda::median(problem, cuda_call.context());
  }
  return {std::move(values), std::move(positions)};
}

const char* objection_to_median(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  if (self.is_complex() || self.scalar_type() == at::kBool) {
    return c10::toString(self.scalar_type());
  }
  const bool is_too_long = self.dim() > 0 && self.size(call[1].toInt()) > INT32_MAX;
  return is_too_long && self.is_cuda() ? "2^31 elements or more" : nullptr;
}

// The functional forms are composed from these.
const OverrideFamily kMedianFamily(
    WhenStrict::PassOn,
    {{"median", {"median.dim_values"}, serve_median<false>, objection_to_median},
     {"nanmedian", {"nanmedian.dim_values"}, serve_median<true>, objection_to_median}});

}  // namespace
}  // namespace torchops::ops::patch
