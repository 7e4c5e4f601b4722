#include "cpu/common/rescale.h"

#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {
namespace {

template <typename T>
TORCHOPS_VECTORIZED void rescale_range(const RescaleProblem& problem, int64_t begin, int64_t end) {
  const auto* values = static_cast<const T*>(problem.values);
  auto* out = static_cast<T*>(problem.out);
  const auto& [counts, run, period] = problem.counts;
  if (!counts) {
    const T multiplier = round_to<T>(problem.multiplier);
    for (int64_t i = begin; i < end; ++i) out[i] = rounded_product(multiplier, values[i]);
    return;
  }
  int64_t count_at = begin / run % period;
  int64_t run_end = (begin / run + 1) * run;
  for (int64_t i = begin; i < end; run_end += run) {
    const int64_t count = counts[count_at];
    for (const int64_t stop = lesser(run_end, end); i < stop; ++i) {
      out[i] = rounded_quotient(values[i], count);
    }
    if (++count_at == period) count_at = 0;
  }
}

}  // namespace

void rescale(const RescaleProblem& problem) {
  visit_float(problem.dtype, [&]<typename T>(T) {
    parallel_for(problem.size, thresholds::kElementwiseGrain,
                 [&](int64_t begin, int64_t end) { rescale_range<T>(problem, begin, end); });
  });
}

}  // namespace torchops::cpu
