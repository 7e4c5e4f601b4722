// A few neighbouring lanes, a team, sum the channels of one head of one update.
#include "core/numeric/divisor.h"
#include "cuda/common/grid_stride.cuh"
#include "cuda/common/shuffle.cuh"
#include "cuda/segment/dot_rows.h"

namespace torchops::cuda {
namespace {

constexpr int kVectorBytes = 16;
// About this many terms to a lane keep the merges cheap.
constexpr int kTermsPerLane = 16;
// On a multiprocessor: more would leave too few registers for a lane's loads.
constexpr int kDotBlocks = 3;

template <typename T, int kCount>
struct alignas(lesser<int>(kCount * sizeof(T), kVectorBytes)) Channels {
  T values[kCount];
};

template <int kCount, typename T>
__device__ __forceinline__ Channels<T, kCount> load_channels(const T* first) {
  return *reinterpret_cast<const Channels<T, kCount>*>(first);
}

// A lane's share of the `count` columns from `first`: kVector of them in every `step`.
template <int kVector, typename Formula, typename Count>
__device__ __forceinline__ FastSum<typename Formula::Term> add_channels(
    const DotProblem& problem, const Formula& formula, int64_t a_row, int64_t b_row, int64_t first,
    Count count, Count step) {
  using T = typename Formula::Element;
  using Term = typename Formula::Term;
  const Count a_stride = kVector == 1 ? problem.a.matrix.column_stride : 1;
  const Count b_stride = kVector == 1 ? problem.b.matrix.column_stride : 1;
  const T* a_first = problem.a.matrix.at<T>(a_row, 0) + first * a_stride;
  const T* b_first = problem.b.matrix.at<T>(b_row, 0) + first * b_stride;
  FastSum<Term> sum{};
  Count column = 0;
  // With no branch between a batch's loads, they are in flight together.
  const auto add_batches = [&]<int kLoads>(std::integral_constant<int, kLoads>) {
#pragma unroll 1
    for (; column + (kLoads - 1) * step < count; column += kLoads * step) {
      Channels<T, kVector> a[kLoads];
      Channels<T, kVector> b[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        b[i] = load_channels<kVector>(b_first + (column + i * step) * b_stride);
        a[i] = load_channels<kVector>(a_first + (column + i * step) * a_stride);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        Channels<Term, kVector> attention{};
        if constexpr (Formula::kHasAttention) {
          attention = load_channels<kVector>(formula.attention() + first + (column + i * step));
        }
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          sum.add(formula.term(a[i].values[j], b[i].values[j], attention.values[j]));
        }
      }
    }
  };
  add_batches(std::integral_constant<int, lesser(kTermsPerLane / kVector, 4)>{});
  add_batches(std::integral_constant<int, 1>{});
  return sum;
}

template <typename Formula, int kVector>
__global__ void __launch_bounds__(kStrideThreads, kDotBlocks)
    dot_kernel(const __grid_constant__ DotProblem problem, Divisor by_heads, int team_bits) {
  const Formula formula(problem);
  const int team = 1 << team_bits;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);
  const int64_t sums = problem.count * problem.heads;
  const auto number_of = [&](int64_t thread) { return lesser(thread >> team_bits, sums - 1); };
  const auto update_of = [&](int64_t thread) {
    return look_up_row(problem.order, by_heads.divide(number_of(thread)));
  };
  // A round's update is looked up two rounds ahead and its rows one, so it waits for memory once.
  int64_t next_update = update_of(first_thread());
  int64_t later_update = update_of(first_thread() + all_threads());
  int64_t next_a_row = look_up_row(problem.a.rows, next_update);
  int64_t next_b_row = look_up_row(problem.b.rows, next_update);
  // Whole warps stay in the loop, for the shuffles.
  const int64_t threads = round_up(sums << team_bits, kWarp);
#pragma unroll 1
  for (int64_t thread = first_thread(); thread < threads; thread += all_threads()) {
    const int64_t number = number_of(thread);
    const int64_t head = number - by_heads.divide(number) * problem.heads;
    const int64_t update = next_update;
    const int64_t a_row = problem.a.checked(next_a_row);
    const int64_t b_row = problem.b.checked(next_b_row);
    next_update = later_update;
    next_a_row = look_up_row(problem.a.rows, next_update);
    next_b_row = look_up_row(problem.b.rows, next_update);
    later_update = update_of(thread + 2 * all_threads());
    FastSum<typename Formula::Term> sum{};
    if (a_row >= 0 && b_row >= 0) {
      using Count = std::conditional_t<kVector == 1, int64_t, int>;
      const int skipped = member * kVector;
      sum = add_channels<kVector, Formula, Count>(problem, formula, a_row, b_row,
                                                  head * problem.channels + skipped,
                                                  problem.channels - skipped, team * kVector);
    }
    for (int distance = team / 2; distance > 0; distance /= 2) {
      sum.merge(shuffle_xor(sum, distance));
    }
    if (member == 0 && number == thread >> team_bits) {
      formula.store(sum, update, head, a_row, b_row);
    }
  }
}

bool moves_as_vectors(const DotProblem& problem, int vector) {
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0;
  };
  const auto has_vectors = [&](const Rows& matrix) {
    return matrix.column_stride == 1 && matrix.row_stride % vector == 0 && is_aligned(matrix.data);
  };
  return problem.channels % vector == 0 && problem.channels < INT32_MAX / 2 &&
         has_vectors(problem.a.matrix) && has_vectors(problem.b.matrix) &&
         is_aligned(problem.attention);
}

}  // namespace

void dot_rows(const DotProblem& problem, const Context& context) {
  const int team_bits = lesser(bit_width((problem.channels - 1) / kTermsPerLane), 5);
  const int64_t resident = int64_t{context.limits.multiprocessors} * kDotBlocks * kStrideThreads;
  const Grid grid = grid_for(lesser((problem.count * problem.heads) << team_bits, resident));
  const Divisor by_heads(problem.heads);
  visit_dot_formula(problem, [&]<typename Formula>(std::type_identity<Formula>) {
    constexpr int kVector = kVectorBytes / sizeof(typename Formula::Element);
    if (moves_as_vectors(problem, kVector)) {
      launch<dot_kernel<Formula, kVector>>(context, grid, problem, by_heads, team_bits);
    } else {
      launch<dot_kernel<Formula, 1>>(context, grid, problem, by_heads, team_bits);
    }
  });
}

}  // namespace torchops::cuda
