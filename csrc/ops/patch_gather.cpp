#include "ops/patch_gather.h"

#include "core/scatter_strategies.h"
#include "cpu/scatter.h"
#include "cuda/scatter.h"
#include "ops/allocation.h"
#include "ops/cuda_call.h"
#include "ops/index_error.h"
#include "ops/routing.h"
#include "ops/row_matrix.h"

namespace torchops::ops::patch {
namespace {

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
      .index = flat_index(terms.keys, terms.count, terms.slots),
      .groups = {},
      .src = RowMatrix(table, /*as_real=*/false).rows(),
      .self = RowMatrix(self, /*as_real=*/false).rows(),
      .out = {out.mutable_data_ptr(), width, 1},
      .prior_fault = terms.fault.defined() ? terms.fault.const_data_ptr<int32_t>() : nullptr,
      .source_rows = optional_int_array(terms.source_rows),
      .weights = terms.weights.defined() ? terms.weights.const_data_ptr() : nullptr};
  CudaCall call(table.device());
  if constexpr (kWithCuda) {
    const DeviceLimits limits = call.context().limits;
    const std::string_view forced = forced_strategy();
    const ScatterPlan plan = forced == "counted" || forced == "binned" || forced == "sorted"
                                 ? plan_scatter(problem, limits, forced)
                                 : plan_by_grouping(problem, limits);
    cuda::scatter(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
  }
  call.finish();
  return out;
}

}  // namespace

void check_source_rows(const char* op, Terms& terms, int64_t rows) {
  if (terms.count == 0) return;
  const ScatterIndex sources = flat_index(terms.source_rows, terms.count, rows);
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

}  // namespace torchops::ops::patch
