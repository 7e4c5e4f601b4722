// Floating-point sums and means of groups.
#include "core/problem/term_source.h"
#include "cuda/segment/float_sums.cuh"

namespace torchops::cuda {

void sum_float_segments(const ScatterJob& job, const Segments& segments, const Context& context) {
  if (job.computed != nullptr) return job.computed->sum_on_cuda(job, segments, context);
  visit_float(job.dtype, [&]<typename T>(T) { launch_float_sums<T>(job, segments, context); });
}

}  // namespace torchops::cuda
