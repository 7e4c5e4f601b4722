// detops::_rescale: values / counts, or without counts multiplier × values, rounded once. It is
// linear in `values` and its own transpose.
#include "ops/scatter/rescale.h"

#include "cpu/common/rescale.h"
#include "cuda/common/rescale.h"
#include "ops/compat/autograd.h"
#include "ops/compat/vmap.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/int_arrays.h"
#include "ops/scatter/checks.h"

namespace torchops::ops {
namespace {

using OptionalCounts = std::optional<at::Tensor>;

const auto& rescale_operator() {
  static const auto op =
      find_operator<at::Tensor(const at::Tensor&, const OptionalCounts&, double)>(
          "detops::_rescale");
  return op;
}

at::Tensor rescale_kernel(const at::Tensor& values, const OptionalCounts& counts,
                          double multiplier) {
  const char* op = "_rescale";
  RescaleProblem problem;
  problem.dtype = dtype_of(op, c10::toRealValueType(values.scalar_type()));
  TORCH_CHECK(is_floating(problem.dtype), op, "(): values must be floating-point or complex");
  at::Tensor out = allocate_tensor(values.sizes(), values.scalar_type(), values.device());
  if (out.numel() == 0) return out;

  const at::Tensor dense = values.contiguous();
  const int64_t reals_per_element = values.is_complex() ? 2 : 1;
  problem.size = out.numel() * reals_per_element;
  problem.values = dense.const_data_ptr();
  problem.out = out.mutable_data_ptr();
  problem.multiplier = multiplier;
  at::Tensor folded_counts;
  if (counts) {
    check_index_dtype(op, *counts);
    check_same_device(op, values, "counts", *counts);
    folded_counts = *counts;
    problem.counts = broadcast_ints(folded_counts, values.sizes(), reals_per_element);
  }

  if (values.is_cpu()) {
    cpu::rescale(problem);
    return out;
  }
  const CudaCall call(values.device());
  if constexpr (kWithCuda) cuda::rescale(problem, call.context());
  return out;
}

at::Tensor rescale_meta(const at::Tensor& values, const OptionalCounts& /*counts*/,
                        double /*multiplier*/) {
  return at::empty_symint(values.sym_sizes(), values.options());
}

std::vector<at::Tensor> rescale_backward(const at::Tensor& grad, const Saved& saved) {
  const at::Tensor& counts = saved.tensors[0];
  return {rescale_operator().call(grad, counts.defined() ? OptionalCounts(counts) : std::nullopt,
                                  saved_double(saved, 0))};
}

at::Tensor rescale_autograd(c10::DispatchKeySet keys, const at::Tensor& values,
                            const OptionalCounts& counts, double multiplier) {
  History history("RescaleBackward", rescale_backward, values);
  at::Tensor result = below_autograd(rescale_operator(), keys, values, counts, multiplier);
  if (history) {
    history.attach(result);
    history.save(counts.value_or(at::Tensor()));
    save_double(history, multiplier);
  }
  if (has_tangent(values)) {
    set_tangent(result, rescale_operator().call(tangent(values), counts, multiplier));
  }
  return result;
}

at::Tensor rescale_batched(const at::Tensor& values, const OptionalCounts& counts,
                           double multiplier) {
  const VmapLevel level;
  if (!level.any_batched(values, counts))
    return rescale_operator().call(values, counts, multiplier);
  OptionalCounts batch_counts;
  if (counts) {
    batch_counts = level.unwrap(*counts);
    while (batch_counts->dim() <= values.dim()) batch_counts = batch_counts->unsqueeze(1);
  }
  return level.wrap(rescale_operator().call(level.unwrap(values), batch_counts, multiplier));
}

}  // namespace

at::Tensor divide_by_counts(const at::Tensor& values, const at::Tensor& counts) {
  return rescale_operator().call(values, counts, 1);
}

void save_double(History& history, double value) {
  const uint64_t bits = to_bits(value);
  history.save_numbers({static_cast<int64_t>(bits >> 32), static_cast<int64_t>(bits & UINT32_MAX)});
}

double saved_double(const Saved& saved, size_t first) {
  return bit_cast<double>((saved.constant<uint64_t>(first) << 32) |
                          saved.constant<uint64_t>(first + 1));
}

bool is_unit_alpha(const char* op, const at::Tensor& source, const at::Scalar& alpha) {
  const c10::complex<double> value = alpha.toComplexDouble();
  TORCH_CHECK(value.imag() == 0 || source.is_complex(), op,
              "(): alpha is complex but self has dtype ", source.scalar_type());
  return value == 1.0;
}

at::Tensor times_alpha(const char* op, const at::Tensor& source, const at::Scalar& alpha) {
  if (is_unit_alpha(op, source, alpha)) return source;
  const c10::complex<double> value = alpha.toComplexDouble();
  const auto times = [&](double real) { return rescale_operator().call(source, {}, real); };
  if (value.imag() != 0) {
    const at::Tensor by_real = times(value.real());
    const at::Tensor by_imag = times(value.imag());
    return at::complex(at::real(by_real) - at::imag(by_imag),
                       at::imag(by_real) + at::real(by_imag));
  }
  if (source.is_floating_point() || source.is_complex()) return times(value.real());
  return source.scalar_type() == at::kBool ? source * alpha.toBool() : source * alpha.toLong();
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_rescale(Tensor values, Tensor? counts, float multiplier) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.impl("_rescale", c10::DispatchKey::CPU, TORCH_FN(rescale_kernel));
  m.impl("_rescale", c10::DispatchKey::CUDA, TORCH_FN(rescale_kernel));
  m.impl("_rescale", c10::DispatchKey::Meta, TORCH_FN(rescale_meta));
  m.impl("_rescale", c10::DispatchKey::Autograd, TORCH_FN(rescale_autograd));
  m.impl("_rescale", c10::DispatchKey::FuncTorchBatched, TORCH_FN(rescale_batched));
}

}  // namespace torchops::ops
