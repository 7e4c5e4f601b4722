#include "cpu/median/median.h"

#include <algorithm>

#include "core/problem/thresholds.h"
#include "cpu/common/runtime.h"

namespace torchops::cpu {

void median(const MedianProblem& problem) {
  visit_bits(problem.dtype, [&]<typename Bits>(Bits) {
    const MedianJob<Bits> job(problem);
    const int64_t grain = ceil_div(thresholds::kElementwiseGrain, job.length);
    parallel_for(job.count(), grain, [&](int64_t begin, int64_t end) {
      const Buffer<Bits> keys(job.length);
      for (int64_t number = begin; number < end; ++number) {
        const Line<const Bits> line = job.line(number);
        int64_t nans = 0;
        for (int64_t i = 0; i < job.length; ++i) {
          keys[i] = job.key(line[i]);
          nans += job.is_nan_key(keys[i]);
        }
        Bits* middle = keys.data() + job.rank(nans);
        std::nth_element(keys.data(), middle, keys.data() + job.length);
        int64_t position = 0;
        while (job.key(line[position]) != *middle) ++position;
        job.write(number, line, position);
      }
    });
  });
}

}  // namespace torchops::cpu
