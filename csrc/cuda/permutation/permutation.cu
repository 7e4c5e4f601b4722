// Every block derives the random words itself, so that a graph replay needs no second launch.
#include "cuda/common/launch.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/permutation/permutation.h"

namespace torchops::cuda {
namespace {

constexpr int kNetworkThreads = 128;
// Values per thread. They share each load of a key and hide each other's latency.
constexpr int kNetworkLanes = 8;
constexpr int kNetworkTile = kNetworkThreads * kNetworkLanes;

struct PositionCheck {
  const char* op;
  FaultRecord* fault;

  // False, after reporting it, if listed position i is out of range.
  __device__ bool load(const PermutationProblem& problem, int64_t i, uint64_t& position) const {
    position = problem.listed_position(i);
    if (position < static_cast<uint64_t>(problem.size)) return true;
    report_fault(fault,
                 {op, FaultKind::Index, problem.positions[i], i, -problem.size, problem.size});
    return false;
  }
};

template <bool kListed>
__global__ void __launch_bounds__(kNetworkThreads)
    permute_by_network(PermutationProblem problem, PositionCheck check) {
  __shared__ Words keys[kMaxFeistelRounds / 2];
  if (threadIdx.x < kMaxFeistelRounds / 2) {
    keys[threadIdx.x] = problem.words(blockIdx.y).block(threadIdx.x);
  }
  __syncthreads();
  const FeistelNetwork network(problem.size, problem.rounds, problem.inverse, keys);

  for (int64_t first = int64_t{blockIdx.x} * kNetworkTile + threadIdx.x; first < problem.count;
       first += int64_t{gridDim.x} * kNetworkTile) {
    const auto remaining = static_cast<int>(lesser<int64_t>(problem.count - first, kNetworkTile));
    uint64_t cells[kNetworkLanes] = {};
    bool wanted[kNetworkLanes];
#pragma unroll
    for (int lane = 0; lane < kNetworkLanes; ++lane) {
      const int64_t i = first + lane * kNetworkThreads;
      wanted[lane] = lane * kNetworkThreads < remaining;
      if constexpr (kListed) {
        wanted[lane] = wanted[lane] && check.load(problem, i, cells[lane]);
      } else {
        cells[lane] = problem.slice_position(i);
      }
    }
    network.map(cells);
    // One branch for all lanes, since few threads have anything to walk.
    bool needs_care = kListed;
#pragma unroll
    for (const uint64_t cell : cells) needs_care |= cell >= static_cast<uint64_t>(problem.size);
    if (needs_care) {
#pragma unroll
      for (int lane = 0; lane < kNetworkLanes; ++lane) {
        // A walk from outside the range might never enter it.
        cells[lane] = wanted[lane] ? network.walk_into_range(cells[lane]) : 0;
      }
    }
    problem.store<kNetworkThreads>(cells, blockIdx.y * problem.count + first, remaining);
  }
}

// The steps of a Fisher-Yates shuffle, listed by the position they swap with. That lets every
// position find its final value on its own, in a few hops, instead of waiting for all the steps.
struct SwapLists {
  static constexpr int kNone = -1;
  int first[kMaxShuffledSize];
  int16_t next[kMaxShuffledSize];
  int16_t target[kMaxShuffledSize];

  // Step s writes s to its target, so the last step that targets a position decides its value. If
  // none does, it holds what its own step copied: the value of that step's target at that time.
  __device__ int final_value(int position) const {
    for (int time = kMaxShuffledSize;; time = position, position = target[position]) {
      int last = kNone;
      for (int step = first[position]; step != kNone; step = next[step]) {
        if (step < time) last = greater(last, step);
      }
      if (last != kNone) return last;
    }
  }
};

__global__ void __launch_bounds__(kMaxShuffledSize)
    permute_by_shuffle(PermutationProblem problem, PositionCheck check) {
  __shared__ SwapLists swaps;
  __shared__ uint16_t table[kMaxShuffledSize];
  const auto step = static_cast<int>(threadIdx.x);
  swaps.first[step] = SwapLists::kNone;
  __syncthreads();
  if (step < problem.size) {
    const RandomWords words = problem.words(blockIdx.y);
    const uint32_t target = swap_target(words, words.block(step / 4), step);
    swaps.target[step] = static_cast<int16_t>(target);
    swaps.next[step] = static_cast<int16_t>(atomicExch(&swaps.first[target], step));
  }
  __syncthreads();
  if (step < problem.size) {
    const int value = swaps.final_value(step);
    table[problem.inverse ? value : step] = static_cast<uint16_t>(problem.inverse ? step : value);
  }
  __syncthreads();

  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + step; i < problem.count;
       i += int64_t{gridDim.x} * blockDim.x) {
    uint64_t position = problem.slice_position(i);
    const bool valid = problem.positions == nullptr || check.load(problem, i, position);
    const uint64_t value[1] = {valid ? table[position] : uint64_t{0}};
    problem.store<1>(value, blockIdx.y * problem.count + i, 1);
  }
}

}  // namespace

void permute(const PermutationProblem& problem, const Context& context) {
  const PositionCheck check{"Permutation", context.fault};
  const auto grid = [&](int threads, int tile, int blocks_per_multiprocessor) {
    const int64_t blocks = lesser<int64_t>(
        ceil_div(problem.count, tile), context.limits.multiprocessors * blocks_per_multiprocessor);
    return Grid{dim3(blocks, problem.batch), dim3(threads)};
  };
  if (problem.is_shuffled()) {
    launch<permute_by_shuffle>(context, grid(kMaxShuffledSize, kMaxShuffledSize, 2), problem,
                               check);
    return;
  }
  // Several waves of blocks even out the tail; each still derives its keys for many tiles.
  const Grid tiles = grid(kNetworkThreads, kNetworkTile, 128);
  if (problem.positions == nullptr) {
    launch<permute_by_network<false>>(context, tiles, problem, check);
  } else {
    launch<permute_by_network<true>>(context, tiles, problem, check);
  }
}

}  // namespace torchops::cuda
