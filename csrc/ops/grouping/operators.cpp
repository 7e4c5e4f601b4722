// The operators behind torchops.Grouping and torchops.torch_scatter. Each has one kernel for every
// device, which returns early for meta tensors. derivatives.cpp has their derivatives.
#include "ops/grouping/operators.h"

#include <bit>
#include <utility>

#include "core/problem/match_terms.h"
#include "ops/grouping/computed_terms.h"
#include "ops/grouping/segments.h"
#include "ops/runtime/dtype.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

// Working in chunks smaller than this would save no memory worth its launches.
constexpr int64_t kMatchChunkElements = 1 << 22;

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

void check_group_integers(std::string_view op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, op,
              "(): ", name, " must be int32 or int64, got ", tensor.scalar_type());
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

c10::SymInt count_of_updates(GroupTensors groups, GroupTensors gather) {
  TORCH_CHECK(groups || gather, "Grouping(): expected a grouping");
  for (const GroupTensors side : {groups, gather}) {
    TORCH_CHECK(!side || side.list.size() >= GroupTensors::kMaxSize - 1,
                "Grouping(): expected the tensors of a grouping");
  }
  if (groups && gather) {
    TORCH_SYM_CHECK(groups.count().sym_eq(gather.count()),
                    "Grouping(): both groupings must have the same number of updates, got ",
                    groups.count(), " and ", gather.count());
  }
  return groups ? groups.count() : gather.count();
}

// `rows` has a row for each group of `side`, one of the two in a call.
void check_group_rows(const char* name, const at::Tensor& rows, GroupTensors side,
                      GroupTensors other) {
  const c10::SymInt count = count_of_updates(side, other);
  TORCH_CHECK(rows.dim() >= 1, "Grouping(): ", name, " must have at least one dim");
  const c10::SymInt expected = side ? side.size() : count;
  TORCH_SYM_CHECK(rows.sym_size(0).sym_eq(expected), "Grouping(): ", name, " must have ", expected,
                  " rows, one for each ", side ? "group it is gathered from" : "update",
                  ", got shape ", rows.sym_sizes());
  for (const GroupTensors tensors : {side, other}) {
    if (!tensors) continue;
    TORCH_CHECK(rows.device() == tensors.offsets().device(), "Grouping(): ", name, " is on ",
                rows.device(), ", but the grouping is on ", tensors.offsets().device());
  }
}

void check_group_weights(const at::Tensor& weights, const at::Tensor& src, GroupTensors groups,
                         GroupTensors gather, ScatterReduce reduce) {
  TORCH_CHECK(reduce == ScatterReduce::Sum || reduce == ScatterReduce::Mean,
              "Grouping(): weights need reduce=\"sum\" or \"mean\"");
  TORCH_CHECK(src.is_floating_point() && weights.scalar_type() == src.scalar_type(),
              "Grouping(): weights and src must have the same floating-point dtype, got ",
              weights.scalar_type(), " and ", src.scalar_type());
  TORCH_CHECK(weights.dim() == 1, "Grouping(): weights must be 1-D, got shape ",
              weights.sym_sizes());
  check_group_rows("weights", weights, {}, groups ? groups : gather);
}

GroupedUpdates join_groups(GroupTensors groups, GroupTensors gather) {
  GroupedUpdates updates{.count = count_of_updates(groups, gather).expect_int(),
                         .offsets = {},
                         .order = groups.order(),
                         .source_rows = gather.keys(),
                         .weights = {},
                         .fault = groups ? groups.fault() : gather.fault()};
  updates.offsets =
      groups ? groups.offsets() : at::arange(updates.count + 1, gather.offsets().options());
  if (groups && gather && !updates.fault.is_cpu()) {
    updates.fault = updates.fault.bitwise_or(gather.fault());
  }
  return updates;
}

at::Tensor group_reduce_kernel(const at::Tensor& src, at::TensorList group_tensors,
                               at::TensorList gather_tensors,
                               const std::optional<at::Tensor>& weights, std::string_view name) {
  using enum ScatterReduce;
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  const ScatterReduce reduce = parse_scatter_reduce(kGroupingName, name);
  const bool is_weighted = weights && weights->defined();
  dtype_of(kGroupingName, src.scalar_type());
  check_group_rows("src", src, gather, groups);
  if (is_weighted) check_group_weights(*weights, src, groups, gather, reduce);
  TORCH_CHECK(!gather || (reduce != Prod && reduce != Set), "Grouping(): reduce=\"", name,
              "\" cannot be fused with gather; reduce gather.gather(src) instead");
  TORCH_CHECK(!src.is_complex() || (reduce != Amax && reduce != Amin), "Grouping(): reduce=\"",
              name, "\" needs a real src, got ", src.scalar_type());
  if (src.is_meta()) {
    return empty_with_rows(src, groups ? groups.size() : gather.count(), src.scalar_type());
  }
  if (!groups && !is_weighted) return take_rows(kGroupingName, src, gather.keys());
  GroupedUpdates updates = join_groups(groups, gather);
  if (is_weighted) updates.weights = weights->contiguous();
  return reduce_groups(
      src, updates, {kGroupingName, reduce, /*include_self=*/false},
      reduce == Prod ? empty_group_values(src, groups.size(), true) : at::Tensor());
}

// For each update, the dot product of the rows that its two groups select.
at::Tensor group_dot_kernel(const at::Tensor& own, const at::Tensor& other,
                            at::TensorList group_tensors, at::TensorList gather_tensors) {
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  check_group_rows("own", own, groups, gather);
  check_group_rows("other", other, gather, groups);
  TORCH_CHECK(own.is_floating_point() && own.scalar_type() == other.scalar_type() &&
                  own.sym_sizes().slice(1) == other.sym_sizes().slice(1),
              "Grouping(): expected floating-point rows of one dtype and shape");
  const c10::SymInt count = count_of_updates(groups, gather);
  if (own.is_meta()) return at::empty_symint({count}, own.options());
  return dot_rows(kGroupingName, count.expect_int(), own, groups.keys(), other, gather.keys(),
                  groups && gather ? groups.order() : at::Tensor());
}

// group_match_kernel for tensors of one floating-point type, without storing the terms.
at::Tensor sum_matches(const at::Tensor& values, const at::Tensor& own, const at::Tensor& other,
                       GroupTensors groups, GroupTensors gather) {
  const RowMatrix value_rows(values, /*as_real=*/false);
  const RowMatrix other_rows(other, /*as_real=*/false);
  const RowMatrix own_rows(own, /*as_real=*/false);
  GroupedUpdates updates = join_groups(groups, gather);
  const at::Tensor source_rows = std::exchange(updates.source_rows, {});
  at::Tensor out = at::empty(own.sizes(), values.options());
  visit_float(value_rows.dtype(kGroupingName), [&]<typename T>(T) {
    const MatchTerms<T> source{.matrices = {value_rows.rows(), other_rows.rows(), own_rows.rows()},
                               .span = own_rows.width(),
                               .source_rows = optional_int_array(source_rows)};
    sum_computed_terms(source, updates, {kGroupingName, ScatterReduce::Sum, false}, out);
  });
  return out;
}

// For each group g, the sum of values[r] × (other[r] == own[g]) over the rows r that its updates
// read, element by element. The derivatives of amax and amin are such sums.
at::Tensor group_match_kernel(const at::Tensor& values, const at::Tensor& own,
                              const at::Tensor& other, at::TensorList group_tensors,
                              at::TensorList gather_tensors) {
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  check_group_rows("own", own, groups, gather);
  check_group_rows("other", other, gather, groups);
  TORCH_CHECK(values.sym_sizes() == other.sym_sizes() && values.device() == other.device() &&
                  own.sym_sizes().slice(1) == other.sym_sizes().slice(1),
              "Grouping(): expected rows of one shape");
  if (own.is_meta()) return empty_with_rows(own, own.sym_size(0), values.scalar_type());
  if (own.numel() == 0) return at::empty(own.sizes(), values.options());
  if (groups && values.is_floating_point() && own.dtype() == values.dtype() &&
      other.dtype() == values.dtype()) {
    return sum_matches(values, own, other, groups, gather);
  }

  const int64_t width = own.numel() / own.size(0);
  const auto match_columns = [&](int64_t first, int64_t end) {
    const auto per_update = [&](const at::Tensor& rows, GroupTensors side) {
      const at::Tensor columns = rows.reshape({rows.size(0), width}).slice(1, first, end);
      return side ? take_rows(kGroupingName, columns, side.keys()) : columns;
    };
    const at::Tensor matches = per_update(own, groups).eq(per_update(other, gather));
    at::Tensor terms =
        gather ? per_update(values, gather).mul_(matches) : values.reshape({-1, width}) * matches;
    if (!groups) return terms;
    return reduce_groups(terms, join_groups(groups, {}),
                         {kGroupingName, ScatterReduce::Sum, false});
  };
  if (!groups || !gather) return match_columns(0, width).reshape(own.sizes()).contiguous();

  // Other types, such as the integers that count ties, store their terms. No input has a row for
  // each update, so they are made a few columns at a time.
  const int64_t elements = greater((own.numel() + other.numel()) / 2, kMatchChunkElements);
  const int64_t count = greater<int64_t>(groups.count().expect_int(), 1);
  const auto step =
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(elements / count) | 1U));
  const at::Tensor out = at::empty({own.size(0), width}, values.options());
  for (int64_t first = 0; first < width; first += step) {
    out.slice(1, first, first + step).copy_(match_columns(first, first + step));
  }
  return out.view(own.sizes());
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
  check_group_rows("src", src, {}, groups);
  if (src.is_meta()) {
    return {empty_with_rows(src, groups.size(), src.scalar_type()),
            empty_with_rows(src, groups.size(), at::kLong)};
  }
  at::Tensor positions;
  at::Tensor values = reduce_groups(src, join_groups(groups, {}), options, {}, &positions);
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

void register_grouping_kernels(torch::Library& m) {
  m.impl("_group_index", TORCH_FN(group_index_kernel));
  m.impl("_group_offsets", TORCH_FN(group_offsets_kernel));
  m.impl("_group_reduce", TORCH_FN(group_reduce_kernel));
  m.impl("_group_dot", TORCH_FN(group_dot_kernel));
  m.impl("_group_match", TORCH_FN(group_match_kernel));
  m.impl("_group_winners", TORCH_FN(group_winners_kernel));
  m.impl("_scatter_winners", TORCH_FN(scatter_winners_kernel));
}

}  // namespace

at::Tensor empty_group_values(const at::Tensor& src, c10::SymInt groups, bool is_product) {
  c10::SymDimVector sizes(src.sym_sizes());
  sizes[0] = std::move(groups);
  return at::full({}, is_product ? 1 : 0, src.options()).expand_symint(sizes);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  for (const char* schema : {
           "_group_index(Tensor index, SymInt size) -> Tensor[]",
           "_group_offsets(Tensor offsets, SymInt count, bool open_ends, str op) -> Tensor[]",
           "_group_reduce(Tensor src, Tensor[] groups, Tensor[] gather, Tensor? weights, "
           "str reduce) -> Tensor",
           "_group_dot(Tensor own, Tensor other, Tensor[] groups, Tensor[] gather) -> Tensor",
           "_group_match(Tensor values, Tensor own, Tensor other, Tensor[] groups, "
           "Tensor[] gather) -> Tensor",
           "_group_winners(Tensor src, Tensor[] groups, bool largest, str op) -> (Tensor, Tensor)",
           "_scatter_winners(Tensor self, int dim, Tensor index, Tensor src, bool largest, "
           "bool include_self, str op) -> (Tensor, Tensor)",
       }) {
    m.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(detops, CPU, m) { register_grouping_kernels(m); }
TORCH_LIBRARY_IMPL(detops, CUDA, m) { register_grouping_kernels(m); }
TORCH_LIBRARY_IMPL(detops, Meta, m) { register_grouping_kernels(m); }

}  // namespace torchops::ops
