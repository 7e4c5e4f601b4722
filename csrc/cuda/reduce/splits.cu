// The launches that complete split sums and extremes.
#include "cuda/reduce/splits.cuh"

namespace torchops::cuda {

void merge_splits(const ReduceJob& job, const Context& context) {
  const auto merge = [&](const auto& reducer) { launch_merge(job, reducer, context); };
  // The partial results of a float sum do not depend on the input's type.
  if (job.pending != nullptr || needs_cast(job.problem)) return visit_casting_reducer(job, merge);
  if (job.takes_words) return visit_word_reducer(job, merge);
  visit_bits_reducer(job, merge);
}

void redo_splits(const ReduceJob& job, const Context& context) {
  visit_float(job.problem.out_type, [&]<typename T>(T) { launch_redo<ExactSum<T>>(job, context); });
}

}  // namespace torchops::cuda
