#include "cpu/permutation/permutation.h"

#include <array>

#include "cpu/common/lanes.h"

namespace torchops::cpu {
namespace {

// About 15 µs of work on one core, which repays a parallel region.
constexpr int64_t kPermutationCpuGrain = 2048;

// Eight AVX2 vectors: enough independent work to hide the latency of the multiplications.
constexpr int kTile = 64;

using ShuffledTable = std::array<uint16_t, kMaxShuffledSize>;

ShuffledTable shuffle(const RandomWords& words, uint32_t size, bool inverse) {
  ShuffledTable values{};
  Words block{};
  for (uint32_t step = 0; step < size; ++step) {
    if (step % 4 == 0) block = words.block(step / 4);
    const uint32_t target = swap_target(words, block, step);
    values[step] = values[target];
    values[target] = static_cast<uint16_t>(step);
  }
  if (!inverse) return values;
  ShuffledTable positions{};
  for (uint32_t i = 0; i < size; ++i) positions[values[i]] = static_cast<uint16_t>(i);
  return positions;
}

// Takes outputs [begin, end) of one batch row a tile at a time. evaluate(cells, filled) turns
// positions into values.
template <typename Evaluate>
TORCHOPS_INLINE void fill_tiles(const PermutationProblem& problem, int64_t row, int64_t begin,
                                int64_t end, const Evaluate& evaluate) {
  uint64_t cells[kTile] = {};
  for (int64_t first = begin; first < end; first += kTile) {
    const auto filled = static_cast<int>(lesser<int64_t>(kTile, end - first));
    if (problem.positions == nullptr) {
      for (int lane = 0; lane < kTile; ++lane) cells[lane] = problem.slice_position(first + lane);
    } else {
      for (int lane = 0; lane < filled; ++lane) cells[lane] = problem.listed_position(first + lane);
    }
    evaluate(cells, filled);
    problem.store<1>(cells, row * problem.count + first, filled);
  }
}

struct ThroughNetwork {
  FeistelNetwork network;

  TORCHOPS_INLINE void operator()(uint64_t (&cells)[kTile], int filled) const {
    network.map(cells);
    for (int lane = 0; lane < filled; ++lane) cells[lane] = network.walk_into_range(cells[lane]);
  }
};

TORCHOPS_WIDELY_VECTORIZED void fill_from_network(const PermutationProblem& problem, int64_t row,
                                                  int64_t begin, int64_t end) {
  const RandomWords words = problem.words(row);
  Words keys[kMaxFeistelRounds / 2];
  for (int pair = 0; pair < problem.rounds / 2; ++pair) keys[pair] = words.block(pair);
  const FeistelNetwork network(problem.size, problem.rounds, problem.inverse, keys);
  fill_tiles(problem, row, begin, end, ThroughNetwork{network});
}

void fill_from_shuffle(const PermutationProblem& problem, int64_t row, int64_t begin, int64_t end) {
  const ShuffledTable table = shuffle(problem.words(row), low_word(problem.size), problem.inverse);
  fill_tiles(problem, row, begin, end, [&](uint64_t (&cells)[kTile], int filled) {
    for (int lane = 0; lane < filled; ++lane) cells[lane] = table[cells[lane]];
  });
}

}  // namespace

void permute(const PermutationProblem& problem) {
  const int64_t count = problem.count;
  parallel_for(problem.batch * count, kPermutationCpuGrain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin / count; row * count < end; ++row) {
      const int64_t first = greater<int64_t>(begin - row * count, 0);
      const int64_t last = lesser(end - row * count, count);
      if (problem.is_shuffled()) {
        fill_from_shuffle(problem, row, first, last);
      } else {
        fill_from_network(problem, row, first, last);
      }
    }
  });
}

}  // namespace torchops::cpu
