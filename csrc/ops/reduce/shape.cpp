#include "ops/reduce/shape.h"

#include <algorithm>
#include <array>

#include "core/problem/reduce_spread.h"
#include "ops/reduce/reduce.h"
#include "ops/runtime/dtype.h"

namespace torchops::ops {
namespace {

// In the order of Reduction.
constexpr std::array<std::string_view, 15> kReductionNames{
    "sum", "nansum", "norm of order 1", "mean", "prod", "amax", "amin", "any", "all", "var",
    "std", "norm",   "logsumexp",       "max",  "min"};

std::optional<Reduction> find_reduction(std::string_view name, bool with_position) {
  const auto* found = std::ranges::find(kReductionNames, name);
  if (found == kReductionNames.end()) return std::nullopt;
  const auto reduction = static_cast<Reduction>(found - kReductionNames.begin());
  if (reduction == Reduction::AbsSum) return std::nullopt;  // Only the patch asks for it.
  return has_position(reduction) == with_position ? std::optional(reduction) : std::nullopt;
}

// A maximum or minimum of no terms is undefined.
void check_has_terms(const char* op, const at::Tensor& self, at::IntArrayRef dims, DimMask mask,
                     Reduction reduction) {
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    if (!mask[dim] || !TORCH_GUARD_OR_FALSE(self.sym_size(dim).sym_eq(0))) continue;
    TORCH_CHECK(!dims.empty(), op, "(): Expected reduction dim to be specified for ",
                reduction_name(reduction), " of a tensor with no elements.");
    TORCH_CHECK_INDEX(false, op, "(): Expected reduction dim ", dim, " to have non-zero size for ",
                      reduction_name(reduction), ".");
  }
}

at::ScalarType check_statistic(at::ScalarType type, Reduction reduction,
                               std::optional<at::ScalarType> dtype) {
  const std::string_view name = reduction_name(reduction);
  const bool is_complex_norm = reduction == Reduction::Norm && !dtype;
  TORCH_CHECK_NOT_IMPLEMENTED(!at::isComplexType(type) || is_complex_norm, "reduce_axis(): ", name,
                              " does not support complex input", dtype ? " with a dtype" : "");
  const at::ScalarType result = dtype.value_or(c10::toRealValueType(type));
  TORCH_CHECK(is_floating(dtype_of("reduce_axis", result)), "reduce_axis(): ", name,
              " needs a floating point ", dtype ? "dtype" : "input or dtype", ", but got ", result);
  return result;
}

}  // namespace

std::string_view reduction_name(Reduction reduction) {
  return kReductionNames.at(static_cast<size_t>(reduction));
}

Reduction parse_reduce_axis_name(std::string_view name) {
  if (const std::optional<Reduction> found = find_reduction(name, false)) return *found;
  TORCH_CHECK(false,
              "reduce_axis(): reduce must be sum, nansum, mean, prod, amax, amin, any, all, "
              "var, std, norm or logsumexp, but got '",
              name, "'");
}

Reduction parse_argreduce_name(std::string_view name) {
  if (const std::optional<Reduction> found = find_reduction(name, true)) return *found;
  TORCH_CHECK(false, "argreduce(): reduce must be max or min, but got '", name, "'");
}

double check_correction(const at::Scalar& correction, Reduction reduction) {
  TORCH_CHECK(!correction.isComplex() && std::fabs(correction.toDouble()) <= kMaxCorrection,
              "reduce_axis(): correction must be a real number of at most 2^62 in size, but got ",
              correction);
  const double value = correction.toDouble();
  TORCH_CHECK(value == 1 || reduction == Reduction::Var || reduction == Reduction::Std,
              "reduce_axis(): correction is for var and std, not for ", reduction_name(reduction));
  return value;
}

at::ScalarType check_reduction(const at::Tensor& self, at::IntArrayRef dims, DimMask mask,
                               Reduction reduction, std::optional<at::ScalarType> dtype) {
  const char* op = has_position(reduction) ? "argreduce" : "reduce_axis";
  const at::ScalarType type = self.scalar_type();
  if (is_statistic(reduction)) return check_statistic(type, reduction, dtype);
  if (is_sum(reduction) || reduction == Reduction::Prod) {
    const bool integral = at::isIntegralType(type, /*includeBool=*/true);
    const at::ScalarType result = dtype.value_or(integral ? at::kLong : type);
    if (!at::isFloat8Type(type)) dtype_of(op, type);
    TORCH_CHECK(dtype_of(op, result) >= DType::Float16 || reduction != Reduction::Mean, op,
                "(): mean needs a floating point or complex ", dtype ? "dtype" : "input or dtype",
                ", but got ", dtype.value_or(type));
    return result;
  }
  TORCH_CHECK(!dtype, op, "(): dtype is for sums, products and statistics, not for ",
              reduction_name(reduction));
  if (reduction == Reduction::Any || reduction == Reduction::All) {
    if (!at::isFloat8Type(type)) dtype_of(op, type);
    return type == at::kByte ? at::kByte : at::kBool;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!is_complex(dtype_of(op, type)), op,
                              "(): ", reduction_name(reduction), " does not support complex input");
  check_has_terms(op, self, dims, mask, reduction);
  return type;
}

}  // namespace torchops::ops
