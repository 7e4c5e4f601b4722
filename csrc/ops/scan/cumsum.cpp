// detops::cumsum: its kernels, derivatives and vmap rule.
#include "ops/scan/cumsum.h"

#include <utility>

#include "cpu/scan/scan.h"
#include "cuda/scan/scan.h"
#include "ops/compat/autograd.h"
#include "ops/compat/vmap.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/lines.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

using OptionalType = std::optional<at::ScalarType>;

// Checks the call, and returns the type of its result.
at::ScalarType check_cumsum(const at::Tensor& self, int64_t dim, OptionalType dtype) {
  at::maybe_wrap_dim(dim, self.dim());
  const bool is_integral = at::isIntegralType(self.scalar_type(), /*includeBool=*/true);
  const at::ScalarType type = dtype.value_or(is_integral ? at::kLong : self.scalar_type());
  TORCH_CHECK_NOT_IMPLEMENTED(dtype_of("cumsum", type) != DType::Bool,
                              "cumsum(): not implemented for dtype ", type);
  return type;
}

void run_scan(const ScanProblem& problem, at::Device device) {
  if (device.is_cpu()) {
    if (!explain_only({problem.inner == 1 ? "rows" : "columns", 0, 0})) cpu::scan(problem);
    return;
  }
  CudaCall call(device);
  if constexpr (kWithCuda) {
    const ScanPlan plan = plan_scan(problem, call.context().limits, forced_strategy());
    if (explain_only(plan.summary)) return;
    cuda::scan(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
  }
}

at::Tensor cumsum_kernel(const at::Tensor& self, int64_t dim, OptionalType dtype) {
  return running_sums(self, dim, dtype);
}

at::Tensor cumsum_meta(const at::Tensor& self, int64_t dim, OptionalType dtype) {
  return self.new_empty_symint(self.sym_sizes(), check_cumsum(self, dim, dtype));
}

const auto& cumsum_operator() {
  static const auto op =
      find_operator<at::Tensor(const at::Tensor&, int64_t, OptionalType)>("detops::cumsum");
  return op;
}

// Saves the numbers (dim, input type).
std::vector<at::Tensor> cumsum_backward(const at::Tensor& grad, const Saved& saved) {
  const int64_t dim = saved.constant(0);
  const auto type = saved.constant<at::ScalarType>(1);
  const at::Tensor terms = grad.is_complex() && !at::isComplexType(type) ? at::real(grad) : grad;
  return {cumsum_operator().call(terms.flip(dim), dim, std::nullopt).flip(dim).to(type)};
}

at::Tensor cumsum_autograd(c10::DispatchKeySet keys, const at::Tensor& self, int64_t dim,
                           OptionalType dtype) {
  History history("DetCumsumBackward", cumsum_backward, self);
  at::Tensor result = below_autograd(cumsum_operator(), keys, self, dim, dtype);
  if (!result.is_floating_point() && !result.is_complex()) return result;
  if (history) {
    history.attach(result);
    history.save_numbers({dim, static_cast<int64_t>(self.scalar_type())});
  }
  if (has_tangent(self)) set_tangent(result, cumsum_operator().call(tangent(self), dim, dtype));
  return result;
}

at::Tensor cumsum_batched(const at::Tensor& self, int64_t dim, OptionalType dtype) {
  const VmapLevel level;
  if (!level.any_batched(self)) return cumsum_operator().call(self, dim, dtype);
  const at::Tensor result = cumsum_operator().call(level.unwrap_with_a_dim(self),
                                                   at::maybe_wrap_dim(dim, self.dim()) + 1, dtype);
  return level.wrap(self.dim() == 0 ? result.squeeze(1) : result);
}

}  // namespace

at::Tensor running_sums(const at::Tensor& self, int64_t dim, OptionalType dtype,
                        const at::Tensor& out) {
  const at::ScalarType type = check_cumsum(self, dim, dtype);
  at::Tensor terms = self.scalar_type() == type ? self : self.to(type);
  // Floats in place are scanned twice, which only pays beside a large copy.
  const bool in_place =
      out.defined() && out.is_same(terms) && out.is_contiguous() &&
      (at::isIntegralType(type, false) || std::cmp_greater(out.nbytes(), max_piece_bytes()));
  at::Tensor result = in_place ? out : allocate_result(self.sizes(), type, terms, out);
  if (result.numel() == 0) return result;
  dim = at::maybe_wrap_dim(dim, self.dim());
  if (terms.is_complex()) terms = at::view_as_real(at::atleast_1d(terms));
  run_scan({fold_lines(terms, dim), result.mutable_data_ptr()}, self.device());
  return result;
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  using c10::DispatchKey;
  for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA}) {
    m.impl("cumsum", torch::dispatch(key, TORCH_FN(cumsum_kernel)));
  }
  m.impl("cumsum", torch::dispatch(DispatchKey::Meta, TORCH_FN(cumsum_meta)));
  m.impl("cumsum", torch::dispatch(DispatchKey::Autograd, TORCH_FN(cumsum_autograd)));
  m.impl("cumsum", torch::dispatch(DispatchKey::FuncTorchBatched, TORCH_FN(cumsum_batched)));
}

}  // namespace torchops::ops
