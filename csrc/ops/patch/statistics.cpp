// Overrides of var, std, var_mean, std_mean, logsumexp, and the vector norms of order 1 and 2.
#include "core/problem/reduce_spread.h"
#include "cuda/reduce/norms.h"
#include "ops/compat/structured_checks.h"
#include "ops/reduce/reduce.h"
#include "ops/reduce/shape.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"

namespace torchops::ops::patch {
namespace {

at::DimVector dims_or_all(const c10::IValue& dims) {
  return dims.isNone() ? at::DimVector() : dims.toDimVector();
}

// PyTorch then casts before, after or not at all, depending on the operator and the device.
constexpr const char* kOutOfAnotherType = "out= of another dtype";

bool has_out_unlike(const Call& call, at::ScalarType type) {
  return call.target() != nullptr && call.target()->scalar_type() != type;
}

// ---- (self, dim?, correction?, keepdim)

double correction_of(const Call& call) {
  return call[2].isNone() ? 1 : call[2].toScalar().toDouble();
}

const char* objection_to_spread(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  if (!self.is_floating_point()) return c10::toString(self.scalar_type());
  if (has_out_unlike(call, self.scalar_type())) return kOutOfAnotherType;
  if (call[2].isComplexDouble() || !(std::fabs(correction_of(call)) <= kMaxCorrection)) {
    return "correction out of range";
  }
  const DimMask mask = reduced_dims(dims_or_all(call[1]), self.dim());
  int64_t terms = 1;
  for (int64_t dim = 0; dim < self.dim(); ++dim) terms *= mask[dim] ? self.size(dim) : 1;
  // PyTorch warns of these, and its result is NaN or infinite in any order.
  const bool has_degrees = self.numel() > 0 && static_cast<double>(terms) > correction_of(call);
  return has_degrees ? nullptr : "no degrees of freedom";
}

template <Reduction kReduction, bool kWithMean>
Results serve_spread(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const at::DimVector dims = dims_or_all(call[1]);
  const bool keepdim = call[3].toBool();
  Results results{
      reduce_axis(self, dims, kReduction, keepdim, {}, correction_of(call), call.out())};
  if (kWithMean) results.push_back(reduce_axis(self, dims, Reduction::Mean, keepdim, {}));
  return results;
}

// ---- (self, dim, keepdim)

at::ScalarType logsumexp_type(const at::Tensor& self) {
  return self.is_floating_point() ? self.scalar_type() : c10::get_default_dtype_as_scalartype();
}

const char* objection_to_logsumexp(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  if (self.is_complex()) return c10::toString(self.scalar_type());
  return has_out_unlike(call, logsumexp_type(self)) ? kOutOfAnotherType : nullptr;
}

Results serve_logsumexp(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  return {reduce_axis(self, call[1].toDimVector(), Reduction::LogSumExp, call[2].toBool(),
                      logsumexp_type(self), 1, call.out())};
}

// ---- (self, order?, dim?, keepdim, dtype?), or a list of tensors with (order, dtype?)

// Empty for an order that is not served.
std::optional<Reduction> norm_of_order(const c10::IValue& order) {
  if (order.isNone()) return Reduction::Norm;
  if (!order.isInt() && !order.isDouble()) return std::nullopt;
  const double value = order.toScalar().toDouble();
  if (value != 1 && value != 2) return std::nullopt;
  return value == 1 ? Reduction::AbsSum : Reduction::Norm;
}

const char* objection_to_order(const Call& call) {
  return norm_of_order(call[1]) ? nullptr : "order other than 1 and 2";
}

template <bool kHasDtype>
std::optional<at::ScalarType> norm_dtype(const Call& call) {
  return kHasDtype ? call[4].toOptional<at::ScalarType>() : std::nullopt;
}

template <bool kHasDtype>
const char* objection_to_norm(const Call& call) {
  if (const char* reason = objection_to_order(call)) return reason;
  const at::Tensor& self = call.tensor(0);
  const at::ScalarType type = norm_dtype<kHasDtype>(call).value_or(self.scalar_type());
  if (self.is_complex()) {
    if (type != self.scalar_type() || norm_of_order(call[1]) != Reduction::Norm) {
      return c10::toString(self.scalar_type());
    }
  } else if (!is_floating(find_dtype(type).value_or(DType::Bool))) {
    return c10::toString(type);
  } else if (!self.is_floating_point()) {
    return c10::toString(self.scalar_type());
  }
  return has_out_unlike(call, c10::toRealValueType(type)) ? kOutOfAnotherType : nullptr;
}

template <bool kHasDtype>
Results serve_norm(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  return {reduce_axis(self, dims_or_all(call[2]), norm_of_order(call[1]).value_or(Reduction::Norm),
                      call[3].toBool(),
                      self.is_complex() ? std::nullopt : norm_dtype<kHasDtype>(call), 1,
                      call.out())};
}

// Unlike the older `norm`, it refuses a dtype that is narrower than the input's.
Results serve_vector_norm(const Call& call) {
  const at::DimVector dims = dims_or_all(call[2]);
  check_as<at::meta::structured_linalg_vector_norm>(call, call.tensor(0), call[1].toScalar(),
                                                    at::OptionalIntArrayRef(dims), call[3].toBool(),
                                                    norm_dtype<true>(call));
  return serve_norm<true>(call);
}

// Whether the tensors are arrays on one GPU that a NormsProblem describes.
bool have_norms_together(const std::vector<at::Tensor>& tensors, at::ScalarType result_type) {
  const at::Tensor& first = tensors[0];
  const at::ScalarType type = first.scalar_type();
  const bool widens = (type == at::kHalf || type == at::kBFloat16) && result_type == at::kFloat;
  return first.is_cuda() && first.is_floating_point() && (type == result_type || widens) &&
         std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
           return tensor.scalar_type() == type && tensor.device() == first.device() &&
                  tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense();
         });
}

Results serve_foreach_norm(const Call& call) {
  const std::vector<at::Tensor> tensors = call[0].toTensorVector();
  const std::optional<at::ScalarType> dtype = call[2].toOptional<at::ScalarType>();
  const at::ScalarType type = dtype.value_or(tensors[0].scalar_type());
  Results norms;
  norms.reserve(tensors.size());
  if (!have_norms_together(tensors, type)) {
    for (const at::Tensor& tensor : tensors) {
      norms.push_back(at::linalg_vector_norm(tensor, call[1].toScalar(), {}, false, dtype));
    }
    return norms;
  }
  CudaCall launches(tensors[0].device());
  if constexpr (kWithCuda) {
    std::vector<cuda::NormArray> arrays;
    arrays.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      norms.push_back(empty_on_current_gpu({}, type));
      arrays.push_back({tensor.const_data_ptr(), norms.back().mutable_data_ptr(), tensor.numel()});
    }
    const cuda::NormsProblem problem{norm_of_order(call[1]).value_or(Reduction::Norm),
                                     dtype_of("_foreach_norm", tensors[0].scalar_type()),
                                     dtype_of("_foreach_norm", type), arrays};
    cuda::reduce_norms(problem, launches.scratch(cuda::norms_scratch_bytes(problem)),
                       launches.context());
  }
  return norms;
}

std::vector<Override> statistic_overrides() {
  using enum Reduction;
  // The other overloads are composed from these, and so is _foreach_norm on the CPU.
  return {
      {"var",
       {"var.correction", "var.correction_out"},
       serve_spread<Var, false>,
       objection_to_spread},
      {"std",
       {"std.correction", "std.correction_out"},
       serve_spread<Std, false>,
       objection_to_spread},
      {"var_mean", {"var_mean.correction"}, serve_spread<Var, true>, objection_to_spread},
      {"std_mean", {"std_mean.correction"}, serve_spread<Std, true>, objection_to_spread},
      {.name = "logsumexp",
       .overloads = {"logsumexp", "logsumexp.out"},
       .serve = serve_logsumexp,
       .objection = objection_to_logsumexp,
       .is_composite = true},
      {"norm",
       {"linalg_vector_norm", "linalg_vector_norm.out"},
       serve_vector_norm,
       objection_to_norm<true>},
      {"norm", {"norm.ScalarOpt_dim", "norm.out"}, serve_norm<false>, objection_to_norm<false>},
      {"norm",
       {"norm.ScalarOpt_dim_dtype", "norm.dtype_out"},
       serve_norm<true>,
       objection_to_norm<true>},
      {"_foreach_norm", {"_foreach_norm.Scalar"}, serve_foreach_norm, objection_to_order},
  };
}

const OverrideFamily kStatisticFamily(WhenStrict::PassOn, statistic_overrides());

}  // namespace
}  // namespace torchops::ops::patch
