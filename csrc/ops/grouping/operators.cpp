// The operators that group updates and reduce the groups, for torchops.Grouping and
// torchops.torch_scatter. derivatives.cpp has their derivatives.
#include "ops/grouping/operators.h"

#include <utility>

#include "core/problem/weighted_terms.h"
#include "ops/grouping/checks.h"
#include "ops/grouping/computed_terms.h"
#include "ops/runtime/dtype.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

at::Tensor empty_with_rows(const at::Tensor& like, c10::SymInt rows, at::ScalarType type) {
  c10::SymDimVector sizes(like.sym_sizes());
  sizes[0] = std::move(rows);
  return at::empty_symint(sizes, like.options().dtype(type));
}

std::vector<at::Tensor> group_list(const GroupedIndex& grouped) {
  std::vector<at::Tensor> list{grouped.offsets, grouped.keys, grouped.fault};
  if (grouped.order.defined()) list.push_back(grouped.order);
  return list;
}

std::vector<at::Tensor> meta_group_list(const at::Tensor& like, const c10::SymInt& size,
                                        const c10::SymInt& count, bool has_order) {
  const bool wide =
      size.sym_ge(INT32_MAX).sym_or(count.sym_ge(INT32_MAX)).guard_or_false(__FILE__, __LINE__);
  const auto array = [&](const c10::SymInt& length) {
    return at::empty_symint({length}, like.options().dtype(wide ? at::kLong : at::kInt));
  };
  return group_list({array(size + 1), array(count), at::empty({1}, like.options().dtype(at::kInt)),
                     has_order ? array(count) : at::Tensor()});
}

// The dispatcher passes a SymInt by value.
// NOLINTBEGIN(performance-unnecessary-value-param)

std::vector<at::Tensor> group_index_kernel(const at::Tensor& index, c10::SymInt size) {
  check_group_integers(kGroupingName, "index", index);
  TORCH_CHECK(index.dim() == 1, "Grouping(): index must be 1-D, got shape ", index.sym_sizes());
  TORCH_SYM_CHECK(size.sym_ge(0), "Grouping(): size must not be negative, got ", size);
  if (index.is_meta()) return meta_group_list(index, size, index.sym_size(0), true);
  return group_list(group_index(kGroupingName, index, size.expect_int()));
}

std::vector<at::Tensor> group_offsets_kernel(const at::Tensor& offsets, c10::SymInt count,
                                             bool open_ends, std::string_view op) {
  check_group_integers(op, "offsets", offsets);
  TORCH_CHECK(offsets.dim() == 1 || (open_ends && offsets.dim() > 1), op,
              "(): offsets must be 1-D, got shape ", offsets.sym_sizes());
  const c10::SymInt length = offsets.sym_size(-1);
  TORCH_SYM_CHECK(length.sym_ge(1), op, "(): offsets must not be empty");
  TORCH_SYM_CHECK(count.sym_ge(0), op, "(): count must not be negative, got ", count);
  if (offsets.is_meta()) {
    c10::SymInt rows = 1;
    for (int64_t dim = 0; dim < offsets.dim() - 1; ++dim) rows *= offsets.sym_size(dim);
    return meta_group_list(offsets, rows * (length + (open_ends ? 1 : -1)), rows * count, false);
  }
  return group_list(group_offsets(static_name(op), offsets, count.expect_int(), open_ends));
}

// NOLINTEND(performance-unnecessary-value-param)

// The lists of both ends of a graph's edges, for sums, means and extremes. They share their flag,
// so this is not for torch.compile.
std::tuple<std::vector<at::Tensor>, std::vector<at::Tensor>> group_edges_kernel(
    const at::Tensor& edges, int64_t first_size, int64_t second_size) {
  constexpr const char* kOp = "MessagePassing.propagate";
  check_group_integers(kOp, "edge_index", edges);
  TORCH_CHECK(edges.dim() == 2 && edges.size(0) == 2, kOp,
              "(): edge_index must have two rows, got shape ", edges.sizes());
  TORCH_CHECK(first_size >= 0 && second_size >= 0, kOp, "(): a size must not be negative");
  const auto [first, second] = group_edges(kOp, edges, {first_size, second_size});
  return {group_list(first), group_list(second)};
}

// Returns the type of the terms: that of the products, or the `dtype` that they are narrowed to.
at::ScalarType check_group_weights(const at::Tensor& weights, const at::Tensor& src,
                                   GroupTensors grouping, ScatterReduce reduce,
                                   std::optional<at::ScalarType> dtype) {
  TORCH_CHECK(reduce == ScatterReduce::Sum || reduce == ScatterReduce::Mean,
              "Grouping(): weights need reduce=\"sum\" or \"mean\"");
  const at::ScalarType type = product_type("weights and src", weights, src);
  check_group_rows("weights", weights, {}, grouping);
  TORCH_CHECK(weights.dim() <= src.dim() &&
                  weights.sym_sizes().slice(1) == src.sym_sizes().slice(1, weights.dim() - 1),
              "Grouping(): weights must be 1-D, or go on with the leading dims of a row of src, "
              "got shapes ",
              weights.sym_sizes(), " and ", src.sym_sizes());
  TORCH_CHECK(is_same_or_widened(dtype.value_or(type), type),
              "Grouping(): cannot narrow products of dtype ", type, " to ", dtype.value_or(type));
  return dtype.value_or(type);
}

// For weights with heads, or of another type than the rows or the terms.
at::Tensor sum_weighted_heads(const at::Tensor& src, const at::Tensor& weights, GroupTensors gather,
                              const GroupedUpdates& updates, ScatterReduce reduce,
                              at::ScalarType type) {
  at::Tensor out = empty_with_rows(src, updates.offsets.numel() - 1, type);
  if (updates.count == 0 || out.numel() == 0) return out.zero_();
  const RowMatrix rows(in_math_type(src), /*as_real=*/false);
  const at::Tensor factors = in_math_type(weights).contiguous();
  const int64_t heads = weights.numel() / updates.count;
  const int64_t channels = rows.width() / heads;
  visit_float(dtype_of(kGroupingName, type), [&]<typename T>(T) {
    const WeightedTerms<T> source{
        .matrices = {rows.rows()},
        .span = channels,
        .source_rows = optional_int_array(gather.keys()),
        .weights = {factors.const_data_ptr<MathType<T>>(), heads, Divisor(channels)}};
    sum_computed_terms(source, updates, {kGroupingName, reduce, /*include_self=*/false}, out);
  });
  return out;
}

// `zero_ties` only changes the derivatives.
at::Tensor group_reduce_kernel(const at::Tensor& src, at::TensorList group_tensors,
                               at::TensorList gather_tensors,
                               const std::optional<at::Tensor>& optional_weights,
                               std::string_view name, std::optional<at::ScalarType> dtype,
                               bool /*zero_ties*/) {
  using enum ScatterReduce;
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  const ScatterReduce reduce = parse_scatter_reduce(kGroupingName, name);
  const at::Tensor weights = optional_weights.value_or(at::Tensor());
  dtype_of(kGroupingName, src.scalar_type());
  const c10::SymInt count = check_groupings(groups, gather);
  check_group_rows("src", src, gather, groups);
  const at::ScalarType type =
      weights.defined() ? check_group_weights(weights, src, groups ? groups : gather, reduce, dtype)
                        : src.scalar_type();
  TORCH_CHECK(dtype.value_or(type) == type, "Grouping(): only weighted terms can be narrowed");
  TORCH_CHECK(!gather || (reduce != Prod && reduce != Set), "Grouping(): reduce=\"", name,
              "\" cannot be fused with gather; reduce gather.gather(src) instead");
  TORCH_CHECK(!src.is_complex() || (reduce != Amax && reduce != Amin), "Grouping(): reduce=\"",
              name, "\" needs a real src, got ", src.scalar_type());
  if (src.is_meta()) return empty_with_rows(src, groups ? groups.size() : count, type);
  if (!groups && !weights.defined()) return take_rows(kGroupingName, src, gather.keys());
  GroupedUpdates updates = updates_by_group(groups, gather);
  if (weights.defined()) {
    if (weights.dim() > 1 || weights.scalar_type() != type || src.scalar_type() != type) {
      return sum_weighted_heads(src, weights, gather, updates, reduce, type);
    }
    updates.weights = weights.contiguous();
  }
  updates.source_rows = gather.keys();
  return reduce_groups(
      src, updates, {kGroupingName, reduce, /*include_self=*/false},
      reduce == Prod ? empty_group_values(src, groups.size(), true) : at::Tensor());
}

ScatterOptions options_for_winners(std::string_view op, const at::Tensor& src, bool largest,
                                   bool include_self) {
  TORCH_CHECK(!src.is_complex(), op, "(): needs a real src, got ", src.scalar_type());
  return {static_name(op), largest ? ScatterReduce::ArgMax : ScatterReduce::ArgMin, include_self};
}

std::tuple<at::Tensor, at::Tensor> group_winners_kernel(const at::Tensor& src,
                                                        at::TensorList group_tensors, bool largest,
                                                        std::string_view op) {
  const GroupTensors groups{group_tensors};
  const ScatterOptions options = options_for_winners(op, src, largest, false);
  check_groupings(groups, {});
  check_group_rows("src", src, {}, groups);
  if (src.is_meta()) {
    return {empty_with_rows(src, groups.size(), src.scalar_type()),
            empty_with_rows(src, groups.size(), at::kLong)};
  }
  at::Tensor positions;
  at::Tensor values = reduce_groups(src, updates_by_group(groups, {}), options, {}, &positions);
  return {std::move(values), std::move(positions)};
}

std::tuple<at::Tensor, at::Tensor> scatter_winners_kernel(const at::Tensor& self, int64_t dim,
                                                          const at::Tensor& index,
                                                          const at::Tensor& src, bool largest,
                                                          bool include_self, std::string_view op) {
  const ScatterOptions options = options_for_winners(op, src, largest, include_self);
  TORCH_CHECK(src.dim() > 0 && index.sym_sizes() == src.sym_sizes(), op,
              "(): index must have the shape of src");
  c10::SymDimVector sizes(src.sym_sizes());
  if (self.dim() == src.dim()) sizes[at::maybe_wrap_dim(dim, src.dim())] = self.sym_size(dim);
  TORCH_CHECK(self.sym_sizes() == c10::SymIntArrayRef(sizes), op, "(): out has shape ",
              self.sym_sizes(), ", which differs from src's ", src.sym_sizes(), " outside dim ",
              dim);
  if (!self.is_meta()) {
    const auto [values, positions] = scatter_with_positions(self, dim, index, src, options);
    return {values.contiguous(), positions.contiguous()};
  }
  return {at::empty_symint(sizes, self.options()),
          at::empty_symint(sizes, self.options().dtype(at::kLong))};
}

}  // namespace

GroupedUpdates updates_by_group(GroupTensors groups, GroupTensors gather) {
  const GroupTensors either = groups ? groups : gather;
  const int64_t count = either.count().expect_int();
  at::Tensor fault = either.fault();
  if (gather && !fault.is_cpu() && !fault.is_same(gather.fault())) {
    fault = fault.bitwise_or(gather.fault());
  }
  return {.count = count,
          .offsets = groups ? groups.offsets() : at::arange(count + 1, gather.offsets().options()),
          .order = groups.order(),
          .source_rows = {},
          .weights = {},
          .fault = fault};
}

at::Tensor empty_group_values(const at::Tensor& src, c10::SymInt groups, bool is_product) {
  c10::SymDimVector sizes(src.sym_sizes());
  sizes[0] = std::move(groups);
  return at::full({}, is_product ? 1 : 0, src.options()).expand_symint(sizes);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  define_group_operator(m, "_group_index(Tensor index, SymInt size) -> Tensor[]",
                        TORCH_FN(group_index_kernel));
  define_group_operator(
      m, "_group_offsets(Tensor offsets, SymInt count, bool open_ends, str op) -> Tensor[]",
      TORCH_FN(group_offsets_kernel));
  define_group_operator(m,
                        "_group_reduce(Tensor src, Tensor[] groups, Tensor[] gather, "
                        "Tensor? weights, str reduce, ScalarType? dtype=None, "
                        "bool zero_ties=False) -> Tensor",
                        TORCH_FN(group_reduce_kernel));
  define_group_operator(
      m, "_group_winners(Tensor src, Tensor[] groups, bool largest, str op) -> (Tensor, Tensor)",
      TORCH_FN(group_winners_kernel));
  define_group_operator(m,
                        "_scatter_winners(Tensor self, int dim, Tensor index, Tensor src, "
                        "bool largest, bool include_self, str op) -> (Tensor, Tensor)",
                        TORCH_FN(scatter_winners_kernel));
  m.def("_group_edges(Tensor edges, int first_size, int second_size) -> (Tensor[], Tensor[])");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    m.impl("_group_edges", torch::dispatch(key, TORCH_FN(group_edges_kernel)));
  }
}

}  // namespace torchops::ops
