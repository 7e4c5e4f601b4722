// detops::_gather_add, which the Inductor pass puts in place of a gather that feeds a scatter. It
// has the same bits, but never holds the gathered rows in memory.
#include "ops/groups.h"
#include "ops/patch.h"
#include "ops/scatter_checks.h"

namespace torchops::ops::patch {
namespace {

at::Tensor with_negatives_wrapped(const at::Tensor& index, int64_t size) {
  return index.add(index.lt(0), size);
}

// self.index_add(0, index, weights[:, None] × table[rows]). `wrap_*` allow negative values.
at::Tensor gather_add(const at::Tensor& self, const at::Tensor& index, bool wrap_index,
                      const at::Tensor& table, const at::Tensor& rows, bool wrap_rows,
                      const std::optional<at::Tensor>& weights) {
  constexpr const char* kOp = "index_add";
  const at::Tensor scale = weights ? weights->reshape(-1).contiguous() : at::Tensor();
  check_same_device(kOp, {self, index, table, rows, scale});
  TORCH_CHECK(self.dim() == 2 && table.dim() == 2 && self.size(1) == table.size(1) &&
                  self.is_floating_point() && self.dtype() == table.dtype() &&
                  rows.numel() == index.numel() &&
                  (!weights || (scale.numel() == index.numel() && scale.dtype() == self.dtype())),
              "_gather_add(): the arguments' shapes or types do not match");
  check_index_dtype(kOp, index);
  check_index_dtype(kOp, rows);
  const at::Tensor keys = wrap_index ? with_negatives_wrapped(index, self.size(0)) : index;
  const at::Tensor sources = wrap_rows ? with_negatives_wrapped(rows, table.size(0)) : rows;
  const GroupedIndex grouped = group_index(kOp, keys.reshape(-1), self.size(0));
  GroupedUpdates updates{keys.numel(),  grouped.offsets,
                         grouped.order, sources.reshape(-1).contiguous(),
                         scale,         grouped.fault};
  ops::check_updates("index_select", updates, table.size(0));
  return reduce_groups(table, updates, {kOp}, self);
}

at::Tensor gather_add_meta(const at::Tensor& self, const at::Tensor& /*index*/, bool /*wrap_index*/,
                           const at::Tensor& /*table*/, const at::Tensor& /*rows*/,
                           bool /*wrap_rows*/, const std::optional<at::Tensor>& /*weights*/) {
  return at::empty_symint(self.sym_sizes(), self.options());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def(
      "_gather_add(Tensor self, Tensor index, bool wrap_index, Tensor table, Tensor rows, "
      "bool wrap_rows, Tensor? weights) -> Tensor");
  m.impl("_gather_add", c10::DispatchKey::CPU, TORCH_FN(gather_add));
  m.impl("_gather_add", c10::DispatchKey::CUDA, TORCH_FN(gather_add));
  m.impl("_gather_add", c10::DispatchKey::Meta, TORCH_FN(gather_add_meta));
}

}  // namespace torchops::ops::patch
