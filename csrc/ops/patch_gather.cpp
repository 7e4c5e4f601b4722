#include "ops/patch_gather.h"

#include "core/scatter_strategies.h"
#include "cpu/scatter.h"
#include "cuda/scatter.h"
#include "ops/allocation.h"
#include "ops/cuda_call.h"
#include "ops/dtype.h"
#include "ops/index_error.h"
#include "ops/int_arrays.h"
#include "ops/patch.h"
#include "ops/scatter_checks.h"

namespace torchops::ops::patch {
namespace {

ScatterIndex vector_as_index(const at::Tensor& values, int64_t slots) {
  return {.values = int_array(values),
          .length = values.numel(),
          .length_stride = values.stride(0),
          .slots = slots};
}

Rows matrix_as_rows(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {const_cast<void*>(matrix.const_data_ptr()), matrix.stride(0),
          matrix.size(1) == 1 ? 1 : matrix.stride(1)};
}

// A sum needs no order within a slot, so the strategies that group for themselves take a few
// launches where group_index takes over a dozen. They end in the same gather.
at::Tensor sum_ungrouped_on_cuda(const at::Tensor& table, const Terms& terms,
                                 const ScatterOptions& options, const at::Tensor& self) {
  const int64_t width = table.size(1);
  at::Tensor out = allocate_tensor({terms.slots, width}, table.scalar_type(), table.device());
  const ScatterProblem problem{
      .op = options.op,
      .dtype = dtype_of(options.op, table.scalar_type()),
      .reduce = options.reduce,
      .include_self = options.include_self,
      .width = width,
      .index = vector_as_index(terms.keys, terms.slots),
      .groups = {},
      .src = matrix_as_rows(table),
      .self = matrix_as_rows(self),
      .out = {out.mutable_data_ptr(), width, 1},
      .prior_fault = terms.fault.defined() ? terms.fault.const_data_ptr<int32_t>() : nullptr,
      .source_rows = terms.source_rows.defined() ? int_array(terms.source_rows) : IntArray(),
      .weights = terms.weights.defined() ? terms.weights.const_data_ptr() : nullptr};
  CudaCall call(table.device());
  if constexpr (kWithCuda) {
    const ScatterPlan plan = plan_by_grouping(problem, call.context().limits);
    cuda::scatter(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
  }
  call.finish();
  return out;
}

at::Tensor index_vector(const char* op, const at::Tensor& index, bool wraps, int64_t size) {
  check_index_dtype(op, index);
  return (wraps ? index.add(index.lt(0), size) : index).reshape(-1);
}

// What the Inductor pass puts in place of a gather that feeds a scatter, with the same bits:
// self.index_add(0, index, weights[:, None] × table[rows]). Without `self` it starts from
// `zero_rows` rows of zeros. `wrap_*` allow negative values.
at::Tensor gather_add(const std::optional<at::Tensor>& self, int64_t zero_rows,
                      const at::Tensor& index, bool wrap_index, const at::Tensor& table,
                      const at::Tensor& rows, bool wrap_rows,
                      const std::optional<at::Tensor>& weights) {
  constexpr const char* kOp = "index_add";
  const at::Tensor start = self.value_or(at::Tensor());
  const int64_t slots = self ? start.size(0) : zero_rows;
  Terms terms;
  terms.count = index.numel();
  terms.slots = slots;
  if (weights) terms.weights = weights->reshape(-1).contiguous();
  check_same_device(kOp, {table, start, index, rows, terms.weights});
  TORCH_CHECK(
      table.dim() == 2 && table.is_floating_point() && rows.numel() == terms.count &&
          (!self ||
           (start.sizes().equals({slots, table.size(1)}) && start.dtype() == table.dtype())) &&
          (!weights || (weights->numel() == terms.count && weights->dtype() == table.dtype())),
      "_gather_add(): the arguments' shapes or types do not match");
  terms.keys = index_vector(kOp, index, wrap_index, slots);
  terms.source_rows = index_vector(kOp, rows, wrap_rows, table.size(0)).contiguous();
  check_source_rows("index_select", terms, table.size(0));
  at::Tensor sums = reduce_terms(table, terms, {kOp}, start);
  count_fused_call();
  return sums;
}

at::Tensor gather_add_meta(const std::optional<at::Tensor>& self, c10::SymInt zero_rows,
                           const at::Tensor& /*index*/, bool /*wrap_index*/,
                           const at::Tensor& table, const at::Tensor& /*rows*/, bool /*wrap_rows*/,
                           const std::optional<at::Tensor>& /*weights*/) {
  return at::empty_symint({self ? self->sym_size(0) : std::move(zero_rows), table.sym_size(1)},
                          table.options());
}

}  // namespace

void check_source_rows(const char* op, Terms& terms, int64_t rows) {
  if (terms.count == 0) return;
  const ScatterIndex sources = vector_as_index(terms.source_rows, rows);
  if (terms.source_rows.is_cpu()) {
    if (const auto fault = cpu::check_index(op, sources, 0)) raise_index_error(*fault);
    return;
  }
  if (!terms.fault.defined()) {
    terms.fault = at::zeros({1}, terms.source_rows.options().dtype(at::kInt));
  }
  const CudaCall call(terms.source_rows.device());
  if constexpr (kWithCuda) {
    cuda::check_index(op, sources, 0, terms.fault.mutable_data_ptr<int32_t>(), call.context());
  }
  call.finish();
}

at::Tensor reduce_terms(const at::Tensor& table, const Terms& terms, const ScatterOptions& options,
                        const at::Tensor& self, at::Tensor* positions) {
  for (const at::Tensor* other : {&self, &terms.weights}) {
    TORCH_CHECK(!other->defined() || other->dtype() == table.dtype(), options.op,
                "(): expected dtype ", table.dtype(), " but got ", other->dtype());
  }
  if (terms.offsets.defined()) return reduce_groups(table, terms, options, self, positions);
  if (table.is_cuda() && table.is_floating_point() && positions == nullptr && terms.count > 0 &&
      terms.slots > 0 && table.size(1) > 0) {
    return sum_ungrouped_on_cuda(table, terms, options, self);
  }
  const GroupedIndex grouped = group_index(options.op, terms.keys, terms.slots);
  const bool has_earlier_flag = table.is_cuda() && terms.fault.defined();
  return reduce_groups(
      table,
      {terms.count, grouped.offsets, grouped.order, terms.source_rows, terms.weights,
       has_earlier_flag ? grouped.fault | terms.fault : grouped.fault},
      options, self, positions);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def(
      "_gather_add(Tensor? self, SymInt zero_rows, Tensor index, bool wrap_index, Tensor table, "
      "Tensor rows, bool wrap_rows, Tensor? weights) -> Tensor");
  m.impl("_gather_add", c10::DispatchKey::CPU, TORCH_FN(gather_add));
  m.impl("_gather_add", c10::DispatchKey::CUDA, TORCH_FN(gather_add));
  m.impl("_gather_add", c10::DispatchKey::Meta, TORCH_FN(gather_add_meta));
}

}  // namespace torchops::ops::patch
