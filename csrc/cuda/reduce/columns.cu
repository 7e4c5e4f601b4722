// Each thread loads a pack of neighbouring columns at a time.
//
// Chosen when: the innermost kept axis has stride 1, and every pack is whole and aligned. Few tall
// columns are split across blocks.
#include "cuda/reduce/columns.cuh"

namespace torchops::cuda {

void reduce_columns(const ReduceJob& job, const Context& context) {
  const auto run = [&]<typename Reducer>(const Reducer& reducer) {
    constexpr int kColumns = columns_per_thread(sizeof(typename Reducer::Element));
    launch<columns_kernel<Reducer, kColumns>>(context, {job.blocks(), kReduceThreads}, job,
                                              reducer);
  };
  if (job.takes_words) return visit_word_reducer(job, run);
  visit_plain_reducer(job, run);
}

}  // namespace torchops::cuda
