#include "ops/grouping/checks.h"

#include "cpu/scatter/scatter.h"
#include "ops/runtime/index_error.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

constexpr const char* kNotAGrouping = "Grouping(): expected the tensors of a grouping, but ";

void check_group_layout(GroupTensors side) {
  const size_t size = side.list.size();
  TORCH_CHECK(size == GroupTensors::kMaxSize || size == GroupTensors::kMaxSize - 1, kNotAGrouping,
              "got ", size, " tensors");
  for (const at::Tensor& tensor : side.list) {
    TORCH_CHECK(tensor.defined() && tensor.dim() == 1 && tensor.is_contiguous(), kNotAGrouping,
                "one is not a contiguous vector");
    TORCH_CHECK(tensor.device() == side.offsets().device(), kNotAGrouping,
                "they are on different devices");
    check_group_integers(kGroupingName, "each tensor of a grouping", tensor);
  }
  TORCH_SYM_CHECK(side.size().sym_ge(0), kNotAGrouping, "it has no offsets");
  TORCH_CHECK(side.fault().scalar_type() == at::kInt && side.fault().sym_numel() == 1,
              kNotAGrouping, "its flag is not one int32");
  if (const at::Tensor order = side.order(); order.defined()) {
    TORCH_SYM_CHECK(order.sym_size(0).sym_eq(side.count()), kNotAGrouping, "it orders ",
                    order.sym_size(0), " of ", side.count(), " updates");
  }
}

void check_group_values(const at::Tensor& values, int64_t limit) {
  if (!values.defined() || values.numel() == 0) return;
  const auto fault = cpu::check_index(kGroupingName, flat_index(values, values.numel(), limit), 0);
  if (fault) raise_index_error(*fault);
}

// A kernel follows the offsets and the order of `groups`, and the keys of `gather`.
void check_group_contents(GroupTensors side, bool is_gather) {
  TORCH_CHECK_INDEX(*side.fault().const_data_ptr<int32_t>() == 0,
                    "Grouping(): this grouping was made from a bad index");
  const int64_t count = side.count().expect_int();
  const int64_t size = side.size().expect_int();
  const IntArray offsets = int_array(side.offsets());
  TORCH_CHECK(offsets[0] == 0 && offsets[size] == count, kNotAGrouping,
              "its offsets do not run from 0 to its ", count, " updates");
  if (is_gather) return check_group_values(side.keys(), size);
  if (const auto fault = cpu::check_offsets(kGroupingName, offsets, size + 1, count)) {
    raise_index_error(*fault);
  }
  check_group_values(side.order(), count);
}

}  // namespace

c10::SymInt check_groupings(GroupTensors groups, GroupTensors gather) {
  TORCH_CHECK(groups || gather, "Grouping(): expected a grouping");
  if (groups) check_group_layout(groups);
  if (gather) check_group_layout(gather);
  if (groups && gather) {
    TORCH_SYM_CHECK(groups.count().sym_eq(gather.count()),
                    "Grouping(): both groupings must have the same number of updates, got ",
                    groups.count(), " and ", gather.count());
  }
  if (groups && groups.offsets().is_cpu()) check_group_contents(groups, /*is_gather=*/false);
  if (gather && gather.offsets().is_cpu()) check_group_contents(gather, /*is_gather=*/true);
  return groups ? groups.count() : gather.count();
}

void check_group_rows(const char* name, const at::Tensor& rows, GroupTensors side,
                      GroupTensors other) {
  TORCH_CHECK(rows.dim() >= 1, "Grouping(): ", name, " must have at least one dim");
  const c10::SymInt expected = side ? side.size() : other.count();
  TORCH_SYM_CHECK(rows.sym_size(0).sym_eq(expected), "Grouping(): ", name, " must have ", expected,
                  " rows, one for each ", side ? "group it is gathered from" : "update",
                  ", got shape ", rows.sym_sizes());
  for (const GroupTensors tensors : {side, other}) {
    if (!tensors) continue;
    TORCH_CHECK(rows.device() == tensors.offsets().device(), "Grouping(): ", name, " is on ",
                rows.device(), ", but the grouping is on ", tensors.offsets().device());
  }
}

void check_group_integers(std::string_view op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, op,
              "(): ", name, " must be int32 or int64, got ", tensor.scalar_type());
}

bool is_same_or_widened(at::ScalarType type, at::ScalarType wide) {
  return wide == type || (wide == at::kFloat && (type == at::kHalf || type == at::kBFloat16));
}

at::ScalarType product_type(const char* names, const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType type =
      a.element_size() > b.element_size() ? a.scalar_type() : b.scalar_type();
  TORCH_CHECK(a.is_floating_point() && is_same_or_widened(a.scalar_type(), type) &&
                  is_same_or_widened(b.scalar_type(), type),
              "Grouping(): ", names,
              " must have the same floating-point dtype, or float32 beside 16 bits, got ",
              a.scalar_type(), " and ", b.scalar_type());
  dtype_of(kGroupingName, type);
  return type;
}

}  // namespace torchops::ops
