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

template <typename T, int kCount>
struct alignas(lesser<int>(kCount * sizeof(T), kVectorBytes)) Channels {
  T values[kCount];
};

template <int kCount, typename T>
__device__ __forceinline__ Channels<T, kCount> load_channels(const T* first) {
  return *reinterpret_cast<const Channels<T, kCount>*>(first);
}

// A lane's share of the columns [first, end): kVector of them in every `step`.
template <int kVector, typename Formula>
__device__ __forceinline__ BoundedSum<typename Formula::Term> add_channels(
    const DotProblem& problem, const Formula& formula, int64_t a_row, int64_t b_row, int64_t first,
    int64_t end, int step) {
  using T = typename Formula::Element;
  constexpr int kLoads = lesser(kTermsPerLane / kVector, 4);
  const auto load = [](const Rows& matrix, int64_t row, int64_t column) {
    return load_channels<kVector>(kVector == 1 ? matrix.at<T>(row, column)
                                               : matrix.at<T>(row, 0) + column);
  };
  BoundedSum<typename Formula::Term> sum{};
#pragma unroll 1
  for (; first < end; first += kLoads * step) {
    Channels<T, kVector> a[kLoads];
    Channels<T, kVector> b[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t column = first + i * step < end ? first + i * step : first;
      a[i] = load(problem.a.matrix, a_row, column);
      b[i] = load(problem.b.matrix, b_row, column);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * step >= end) continue;
      Channels<typename Formula::Term, kVector> attention{};
      if constexpr (Formula::kHasAttention) {
        attention = load_channels<kVector>(formula.attention() + first + i * step);
      }
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        sum.add(formula.term(a[i].values[j], b[i].values[j], attention.values[j]));
      }
    }
  }
  return sum;
}

template <typename Formula, int kVector>
__global__ void __launch_bounds__(kStrideThreads, 4)
    dot_kernel(const __grid_constant__ DotProblem problem, Divisor by_heads, int team_bits) {
  const Formula formula(problem);
  const int team = 1 << team_bits;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);
  const int64_t sums = problem.count * problem.heads;
  // Whole warps stay in the loop, for the shuffles.
  const int64_t threads = round_up(sums << team_bits, kWarp);
  for (int64_t thread = first_thread(); thread < threads; thread += all_threads()) {
    const int64_t number = lesser(thread >> team_bits, sums - 1);
    const int64_t place = by_heads.divide(number);
    const int64_t head = number - place * problem.heads;
    const int64_t update = problem.order ? problem.order[place] : place;
    const int64_t a_row = problem.a.row_of(update);
    const int64_t b_row = problem.b.row_of(update);
    BoundedSum<typename Formula::Term> sum{};
    if (a_row >= 0 && b_row >= 0) {
      const int64_t first = head * problem.channels;
      sum = add_channels<kVector>(problem, formula, a_row, b_row, first + member * kVector,
                                  first + problem.channels, team * kVector);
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
  return problem.channels % vector == 0 && has_vectors(problem.a.matrix) &&
         has_vectors(problem.b.matrix) && is_aligned(problem.attention);
}

}  // namespace

void dot_rows(const DotProblem& problem, const Context& context) {
  const int team_bits = lesser(bit_width((problem.channels - 1) / kTermsPerLane), 5);
  const Grid grid = grid_for((problem.count * problem.heads) << team_bits);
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
