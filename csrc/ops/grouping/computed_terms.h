// Exact sums, by group, of terms that an operator computes. See core/problem/term_source.h.
#pragma once

#include <algorithm>

#include "core/problem/term_source.h"
#include "cuda/segment/plan.h"
#include "ops/grouping/segments.h"
#include "ops/runtime/cuda_call.h"

namespace torchops::ops {

// For ScatterProblem::computed. It points to `source`.
template <TermSource Source>
ComputedTerms computed_terms(const Source& source) {
  constexpr int64_t kVector = geometry::full_vector(sizeof(typename Source::Result));
  const auto is_aligned = [](const Rows& matrix) {
    return matrix.column_stride == 1 && matrix.row_stride % kVector == 0 &&
           reinterpret_cast<uintptr_t>(matrix.data) %
                   (kVector * sizeof(typename Source::Element)) ==
               0;
  };
  ComputedTerms terms{
      .source = &source,
      .has_wider_terms = !std::is_same_v<typename Source::Term, typename Source::Result>,
      .has_aligned_vectors =
          source.span % kVector == 0 && std::ranges::all_of(source.matrices, is_aligned),
      .stage_on_cpu = &cpu::TermKernel<Source>::stage};
  if constexpr (kWithCuda) terms.sum_on_cuda = &cuda::TermKernel<Source>::sum;
  return terms;
}

// Fills `out`, a new contiguous (groups, ...) of the source's Result, with each group's Sum or
// Mean. `updates` has offsets, and neither source rows nor weights: those are the source's affair.
template <TermSource Source>
void sum_computed_terms(const Source& source, const GroupedUpdates& updates,
                        const ScatterOptions& options, const at::Tensor& out) {
  TORCH_INTERNAL_ASSERT(out.element_size() == sizeof(typename Source::Result));
  if (updates.count == 0 || out.numel() == 0) {
    out.zero_();
    return;
  }
  const ComputedTerms terms = computed_terms(source);
  ScatterProblem problem = problem_of(updates, options, out);
  problem.computed = &terms;
  run_scatter(problem, out.device());
}

}  // namespace torchops::ops
