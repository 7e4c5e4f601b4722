#include "ops/grouping/row_sums.h"

#include "ops/runtime/allocation.h"
#include "ops/scatter/passes.h"
#include "ops/scatter/row_matrix.h"
#include "ops/scatter/strided.h"

namespace torchops::ops::patch {
namespace {

bool can_sum_directly(const at::Tensor& table, const RowTerms& terms) {
  return table.is_cuda() && table.is_floating_point() && terms.count > 0 && terms.slots > 0 &&
         table.numel() > 0;
}

void check_term_types(const at::Tensor& table, const RowTerms& terms, const char* op,
                      const at::Tensor& self) {
  for (const at::Tensor* other : {&self, &terms.weights}) {
    TORCH_CHECK(!other->defined() || other->dtype() == table.dtype(), op, "(): expected dtype ",
                table.dtype(), " but got ", other->dtype());
  }
}

at::Tensor sum_directly_on_cuda(const at::Tensor& table, const RowTerms& terms,
                                const ScatterOptions& options, const at::Tensor& self,
                                const char* source_op = nullptr) {
  at::Tensor out =
      allocate_tensor({terms.slots, table.size(1)}, table.scalar_type(), table.device());
  sum_terms_on_cuda(out, table, terms, options, self, source_op);
  return out;
}

ScatterProblem problem_of_terms(const at::Tensor& out, const RowMatrix& table,
                                const RowTerms& terms, const ScatterOptions& options,
                                const RowMatrix& self) {
  ScatterProblem problem = problem_of(terms, options, out);
  if (!terms.offsets.defined()) problem.index = flat_index(terms.keys, terms.count, terms.slots);
  problem.src = table.rows();
  problem.self = self.rows();
  return problem;
}

}  // namespace

at::Tensor sum_scaled_terms_in_passes(const at::Tensor& table, const RowTerms& terms, double alpha,
                                      const char* op, const at::Tensor& self) {
  at::Tensor out =
      allocate_tensor({terms.slots, table.size(1)}, table.scalar_type(), table.device());
  const RowMatrix rows(table, /*as_real=*/false);
  const RowMatrix start(self, /*as_real=*/false);
  StridedScatter scatter = strided_problem(problem_of_terms(out, rows, terms, {op}, start));
  scatter.alpha.real = alpha;
  scatter_in_passes(scatter, table.device());
  return out;
}

// A sum needs no order within a slot, so the strategies that group for themselves take a few
// launches where group_index takes over a dozen. They end in the same segment kernel.
void sum_terms_on_cuda(const at::Tensor& out, const at::Tensor& table, const RowTerms& terms,
                       const ScatterOptions& options, const at::Tensor& self,
                       const char* source_op) {
  const RowMatrix rows(table, /*as_real=*/false);
  const RowMatrix start(self, /*as_real=*/false);
  ScatterProblem problem = problem_of_terms(out, rows, terms, options, start);
  if (source_op != nullptr) {
    problem.source_limit = table.size(0);
    problem.source_op = source_op;
  }
  run_scatter(problem, table.device());
}

at::Tensor reduce_terms(const at::Tensor& table, const RowTerms& terms,
                        const ScatterOptions& options, const at::Tensor& self,
                        at::Tensor* positions) {
  check_term_types(table, terms, options.op, self);
  if (terms.offsets.defined()) return reduce_groups(table, terms, options, self, positions);
  if (positions == nullptr && can_sum_directly(table, terms)) {
    return sum_directly_on_cuda(table, terms, options, self);
  }
  const GroupedIndex grouped = group_index(options.op, terms.keys, terms.slots);
  const bool has_earlier_flag = table.is_cuda() && terms.fault.defined();
  return reduce_groups(
      table,
      {terms.count, grouped.offsets, grouped.order, terms.source_rows, terms.weights,
       has_earlier_flag ? grouped.fault | terms.fault : grouped.fault},
      options, self, positions);
}

at::Tensor check_and_reduce_terms(const char* source_op, const at::Tensor& table, RowTerms terms,
                                  const ScatterOptions& options, const at::Tensor& self) {
  if (can_sum_directly(table, terms)) {
    check_term_types(table, terms, options.op, self);
    return sum_directly_on_cuda(table, terms, options, self, source_op);
  }
  if (terms.offsets.defined()) {
    check_updates(source_op, terms, table.size(0));
  } else {
    check_source_rows(source_op, terms, table.size(0));
  }
  return reduce_terms(table, terms, options, self);
}

}  // namespace torchops::ops::patch
