#include "cuda/common/grid_stride.cuh"
#include "cuda/segment/dot_rows.h"

namespace torchops::cuda {
namespace {

template <typename T>
__device__ BoundedSum<T> from_other_lane(BoundedSum<T> sum, int distance) {
  sum.low = __shfl_xor_sync(kAllLanes, sum.low, distance);
  sum.high = __shfl_xor_sync(kAllLanes, sum.high, distance);
  if constexpr (std::is_same_v<T, double>)
    sum.lead = __shfl_xor_sync(kAllLanes, sum.lead, distance);
  return sum;
}

// 2^team_bits neighbouring lanes share an update.
template <typename T>
__global__ void __launch_bounds__(kStrideThreads) dot_kernel(DotProblem problem, int team_bits) {
  const int team = 1 << team_bits;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);
  // Whole warps stay in the loop, for the shuffles.
  const int64_t threads = round_up(problem.count << team_bits, kWarp);
  for (int64_t thread = first_thread(); thread < threads; thread += all_threads()) {
    const int64_t place = lesser(thread >> team_bits, problem.count - 1);
    const int64_t update = problem.order ? problem.order[place] : place;
    const int64_t a_row = problem.a.row_of(update);
    const int64_t b_row = problem.b.row_of(update);
    const bool in_range = a_row >= 0 && b_row >= 0;
    BoundedSum<T> sum{};
    if (in_range) {
      constexpr int kLoads = 4;
      for (int64_t first = member; first < problem.width; first += kLoads * team) {
        T terms[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          terms[i] = problem.term<T>(a_row, b_row, lesser(first + i * team, problem.width - 1));
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (first + i * team < problem.width) sum.add(terms[i]);
        }
      }
    }
    for (int distance = team / 2; distance > 0; distance /= 2) {
      sum.merge(from_other_lane(sum, distance));
    }
    if (member == 0 && place == thread >> team_bits) {
      static_cast<T*>(problem.out)[update] =
          in_range ? problem.result(sum, a_row, b_row) : computed_nan<T>();
    }
  }
}

}  // namespace

void dot_rows(const DotProblem& problem, const Context& context) {
  // About sixteen terms to a lane keep the merges cheap.
  const int team_bits = lesser(bit_width((problem.width - 1) / 16), 5);
  visit_float(problem.dtype, [&]<typename T>(T) {
    launch<dot_kernel<T>>(context, grid_for(problem.count << team_bits), problem, team_bits);
  });
}

}  // namespace torchops::cuda
