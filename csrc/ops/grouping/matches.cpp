// _group_match: for each group g, the sum of values[r] × (other[r] == own[g]) over the rows r that
// its updates read, element by element. The derivatives of amax and amin are such sums.
#include "core/problem/match_terms.h"
#include "ops/grouping/checks.h"
#include "ops/grouping/computed_terms.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

// The temporaries of this many terms stay under 64 MB.
constexpr int64_t kMatchChunkElements = 1 << 21;

void sum_float_matches(const at::Tensor& values, const at::Tensor& own, const at::Tensor& other,
                       GroupTensors groups, GroupTensors gather, const at::Tensor& out) {
  const RowMatrix value_rows(values, /*as_real=*/false);
  const RowMatrix other_rows(other, /*as_real=*/false);
  const RowMatrix own_rows(own, /*as_real=*/false);
  visit_float(value_rows.dtype(kGroupingName), [&]<typename T>(T) {
    const MatchTerms<T> source{.matrices = {value_rows.rows(), other_rows.rows(), own_rows.rows()},
                               .span = own_rows.width(),
                               .source_rows = optional_int_array(gather.keys())};
    sum_computed_terms(source, updates_by_group(groups, gather), kGroupSum, out);
  });
}

// Some updates at a time, where no sum rounds: of integers, or of one term.
void add_matches_in_chunks(const at::Tensor& values, const at::Tensor& own, const at::Tensor& other,
                           GroupTensors groups, GroupTensors gather, int64_t count,
                           const at::Tensor& out) {
  if (groups) out.zero_();
  const int64_t step = greater<int64_t>(kMatchChunkElements / (own.numel() / own.size(0)), 1);
  for (int64_t first = 0; first < count; first += step) {
    const auto chunk = [&](const at::Tensor& rows) { return rows.slice(0, first, first + step); };
    const auto per_update = [&](const at::Tensor& rows, GroupTensors side) {
      return side ? take_rows(kGroupingName, rows, chunk(side.keys())) : chunk(rows);
    };
    const at::Tensor matches = per_update(own, groups).eq(per_update(other, gather));
    if (groups) {
      index_scatter_out(out, 0, chunk(groups.keys()), per_update(values, gather) * matches,
                        {kGroupingName, ScatterReduce::Sum, /*include_self=*/true}, out);
    } else {
      at::Tensor terms = chunk(out);
      at::mul_out(terms, per_update(values, gather), matches);
    }
  }
}

at::Tensor group_match_kernel(const at::Tensor& values, const at::Tensor& own,
                              const at::Tensor& other, at::TensorList group_tensors,
                              at::TensorList gather_tensors) {
  const GroupTensors groups{group_tensors};
  const GroupTensors gather{gather_tensors};
  const c10::SymInt count = check_groupings(groups, gather);
  check_group_rows("own", own, groups, gather);
  check_group_rows("other", other, gather, groups);
  TORCH_CHECK(values.sym_sizes() == other.sym_sizes() && values.device() == other.device() &&
                  own.sym_sizes().slice(1) == other.sym_sizes().slice(1),
              "Grouping(): expected rows of one shape");
  const bool is_integer = at::isIntegralType(values.scalar_type(), /*includeBool=*/false);
  TORCH_CHECK(own.dtype() == other.dtype() &&
                  (is_integer || (values.is_floating_point() && values.dtype() == own.dtype())),
              "Grouping(): expected rows of one real dtype, or integer values");
  at::Tensor out = at::empty_symint(own.sym_sizes(), values.options());
  if (own.is_meta() || own.numel() == 0) return out;
  if (groups && !is_integer) {
    sum_float_matches(values, own, other, groups, gather, out);
  } else {
    add_matches_in_chunks(values, own, other, groups, gather, count.expect_int(), out);
  }
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  define_group_operator(m,
                        "_group_match(Tensor values, Tensor own, Tensor other, Tensor[] groups, "
                        "Tensor[] gather) -> Tensor",
                        TORCH_FN(group_match_kernel));
}

}  // namespace torchops::ops
