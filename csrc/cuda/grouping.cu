#include "cuda/grouping.h"
#include "cuda/launch.cuh"
#include "cuda/report_fault.cuh"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;

// The kernels stride over the rest.
Grid grid_for(int64_t threads) {
  return {static_cast<unsigned>(lesser<int64_t>(ceil_div(threads, kThreads), 1 << 20)), kThreads};
}

__device__ int64_t first_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ int64_t all_threads() { return int64_t{gridDim.x} * kThreads; }

__global__ void copy_offsets(OffsetsProblem problem, int32_t* flag, FaultRecord* record) {
  for (int64_t i = first_thread(); i < problem.rows * problem.length; i += all_threads()) {
    IndexFault fault;
    if (!problem.check(i, fault) && atomicExch(flag, 1) == 0) report_fault(record, fault);
  }
  for (int64_t group = first_thread(); group <= problem.groups(); group += all_threads()) {
    problem.write(problem.offsets, group, problem.start_of(group));
  }
}

// A search for each update takes the same time however the groups' lengths are skewed.
__global__ void find_keys(OffsetsProblem problem, const int32_t* flag) {
  const IntArray offsets{problem.offsets, problem.wide};
  const bool failed = *flag != 0;
  for (int64_t update = first_thread(); update < problem.updates(); update += all_threads()) {
    int64_t low = 0;
    int64_t high = problem.groups();
    while (high - low > 1) {
      const int64_t middle = (low + high) >> 1;
      if (offsets[middle] <= update) {
        low = middle;
      } else {
        high = middle;
      }
    }
    problem.write(problem.keys, update, failed ? -1 : low);
  }
}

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
__global__ void __launch_bounds__(kThreads) dot_kernel(DotProblem problem, int team_bits) {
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

void group_offsets(const OffsetsProblem& problem, int32_t* flag, const Context& context) {
  launch<copy_offsets>(context, grid_for(problem.rows * problem.length + 1), problem, flag,
                       context.fault);
  if (problem.updates() > 0) launch<find_keys>(context, grid_for(problem.updates()), problem, flag);
}

void dot_rows(const DotProblem& problem, const Context& context) {
  // About sixteen terms to a lane keep the merges cheap.
  const int team_bits = lesser(bit_width((problem.width - 1) / 16), 5);
  visit_float(problem.dtype, [&]<typename T>(T) {
    launch<dot_kernel<T>>(context, grid_for(problem.count << team_bits), problem, team_bits);
  });
}

}  // namespace torchops::cuda
