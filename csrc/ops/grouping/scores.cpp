// A number for each update and head, from the rows that its two groups select: their dot product,
// or GATv2's score. score_derivatives.cpp has their derivatives.
#include "core/problem/score_terms.h"
#include "ops/grouping/checks.h"
#include "ops/grouping/computed_terms.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

// Returns the shape of the result, which keeps the first `head_dims` dims of a row.
c10::SymDimVector check_score_rows(const at::Tensor& own, const at::Tensor& other,
                                   GroupTensors groups, GroupTensors gather, int64_t head_dims) {
  c10::SymDimVector sizes{check_groupings(groups, gather)};
  check_group_rows("own", own, groups, gather);
  check_group_rows("other", other, gather, groups);
  TORCH_CHECK(own.sym_sizes().slice(1) == other.sym_sizes().slice(1),
              "Grouping(): own and other must have rows of one shape, got shapes ", own.sym_sizes(),
              " and ", other.sym_sizes());
  TORCH_CHECK(head_dims >= 0 && head_dims < own.dim(),
              "Grouping(): own must have a dim of channels to sum over, got shape ",
              own.sym_sizes());
  const c10::SymIntArrayRef heads = own.sym_sizes().slice(1, head_dims);
  sizes.append(heads.begin(), heads.end());
  return sizes;
}

c10::SymDimVector check_score(const at::Tensor& own, const at::Tensor& other,
                              const at::Tensor& attention, GroupTensors groups,
                              GroupTensors gather) {
  TORCH_CHECK(groups && gather, "Grouping(): expected two groupings");
  c10::SymDimVector sizes = check_score_rows(own, other, groups, gather, own.dim() - 2);
  TORCH_CHECK(attention.sym_sizes() == own.sym_sizes().slice(1),
              "Grouping(): attention must have the shape of a row, ", own.sym_sizes().slice(1),
              ", got ", attention.sym_sizes());
  TORCH_CHECK(attention.device() == own.device(), "Grouping(): attention is on ",
              attention.device(), ", but the grouping is on ", own.device());
  TORCH_CHECK(own.dtype() == other.dtype(), "Grouping(): own and other must have one dtype, got ",
              own.scalar_type(), " and ", other.scalar_type());
  TORCH_CHECK(product_type("own and attention", own, attention) == attention.scalar_type(),
              "Grouping(): attention must not be narrower than own, got ", attention.scalar_type(),
              " and ", own.scalar_type());
  return sizes;
}

at::Tensor empty_scores(c10::SymIntArrayRef sizes, const at::Tensor& own, at::ScalarType term_type,
                        std::optional<at::ScalarType> dtype) {
  TORCH_CHECK(is_same_or_widened(term_type, dtype.value_or(term_type)),
              "Grouping(): cannot sum terms of dtype ", term_type, " to ",
              dtype.value_or(term_type));
  return at::empty_symint(sizes, own.options().dtype(dtype.value_or(term_type)));
}

at::Tensor group_dot_kernel(const at::Tensor& own, const at::Tensor& other,
                            at::TensorList group_tensors, at::TensorList gather_tensors,
                            int64_t head_dims, std::optional<at::ScalarType> dtype) {
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  const c10::SymDimVector sizes = check_score_rows(own, other, groups, gather, head_dims);
  const at::ScalarType type = product_type("own and other", own, other);
  at::Tensor out = empty_scores(sizes, own, type, dtype);
  if (own.is_meta()) return out;
  sum_row_pairs(kGroupingName,
                {.a = own.to(type),
                 .a_rows = groups.keys(),
                 .b = other.to(type),
                 .b_rows = gather.keys(),
                 .order = groups && gather ? groups.order() : at::Tensor(),
                 .attention = {}},
                out);
  return out;
}

at::Tensor group_score_kernel(const at::Tensor& own, const at::Tensor& other,
                              const at::Tensor& attention, at::TensorList group_tensors,
                              at::TensorList gather_tensors, double slope,
                              std::optional<at::ScalarType> dtype) {
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  at::Tensor out = empty_scores(check_score(own, other, attention, groups, gather), own,
                                attention.scalar_type(), dtype);
  if (own.is_meta()) return out;
  sum_row_pairs(kGroupingName,
                {own, groups.keys(), other, gather.keys(), groups.order(), attention, slope}, out);
  return out;
}

// The gradient of `own`, or of `attention`. The score is symmetric, so swapping the sides gives
// that of `other`.
at::Tensor group_score_gradient_kernel(const at::Tensor& grad, const at::Tensor& own,
                                       const at::Tensor& other, const at::Tensor& attention,
                                       at::TensorList group_tensors, at::TensorList gather_tensors,
                                       double slope, bool of_attention) {
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  const c10::SymDimVector sizes = check_score(own, other, attention, groups, gather);
  TORCH_CHECK(grad.sym_sizes() == c10::SymIntArrayRef(sizes) && grad.dtype() == attention.dtype() &&
                  grad.device() == own.device(),
              "Grouping(): expected a gradient for each score, in the dtype of attention");
  const at::Tensor& input = of_attention ? attention : own;
  at::Tensor out = at::empty_symint(input.sym_sizes(), input.options());
  if (own.is_meta()) return out;
  if (grad.numel() == 0 || out.numel() == 0) return out.zero_();
  // The kernel's 32-bit form is chosen by the groups and updates alone.
  TORCH_CHECK_NOT_IMPLEMENTED(greater(own.size(0), other.size(0)) <= UINT32_MAX,
                              "Grouping(): a score's gradient takes fewer than 2^32 rows");

  GroupedUpdates updates = updates_by_group(groups, gather);
  if (of_attention) {  // One group has every update.
    updates.offsets = at::arange(0, updates.count + 1, updates.count, updates.offsets.options());
  }
  const RowMatrix own_rows(own, /*as_real=*/false);
  const RowMatrix other_rows(other, /*as_real=*/false);
  const at::Tensor gradients = in_math_type(grad).contiguous();
  const at::Tensor factors = in_math_type(attention).contiguous();
  const int64_t channels = own.size(-1);
  const auto sum_terms = [&]<typename T, typename Out>(T, Out) {
    using Term = MathType<T>;
    const ScoreTerms<T, Out> source{
        .matrices = {own_rows.rows(), other_rows.rows()},
        .span = channels,
        .own_rows = int_array(groups.keys()),
        .other_rows = int_array(gather.keys()),
        .gradients = {gradients.const_data_ptr<Term>(), own_rows.width() / channels,
                      Divisor(channels)},
        .attention = of_attention ? nullptr : factors.const_data_ptr<Term>(),
        .slope = static_cast<Term>(slope)};
    sum_computed_terms(source, updates, kGroupSum, of_attention ? out.unsqueeze(0) : out);
  };
  visit_float(own_rows.dtype(kGroupingName), [&]<typename T>(T) {
    if (out.dtype() == own.dtype()) return sum_terms(T{}, T{});
    sum_terms(T{}, MathType<T>{});
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  define_group_operator(m,
                        "_group_dot(Tensor own, Tensor other, Tensor[] groups, Tensor[] gather, "
                        "int head_dims=0, ScalarType? dtype=None) -> Tensor",
                        TORCH_FN(group_dot_kernel));
  define_group_operator(m,
                        "_group_score(Tensor own, Tensor other, Tensor attention, Tensor[] groups, "
                        "Tensor[] gather, float slope, ScalarType? dtype) -> Tensor",
                        TORCH_FN(group_score_kernel));
  define_group_operator(
      m,
      "_group_score_gradient(Tensor grad, Tensor own, Tensor other, Tensor attention, "
      "Tensor[] groups, Tensor[] gather, float slope, bool of_attention) -> Tensor",
      TORCH_FN(group_score_gradient_kernel));
}

}  // namespace torchops::ops
