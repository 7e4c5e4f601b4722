// Redoes, with ExactSum, the float sums of a tile that their intervals did not prove.
#pragma once

#include <vector>

#include "core/exact_sum.h"
#include "cpu/reduce_tiles.h"

namespace torchops::cpu {

// An unproved result is all ones: a NaN, but not the computed one.
template <typename T>
inline constexpr auto kUnproved = static_cast<BitsOf<T>>(~uint64_t{0});

// Terms at a time: few enough for the cache lines of one column to still be there for the next.
inline constexpr int64_t kRedoBatch = 256;

// Adds at most kRedoBatch values of T, far faster than one by one. Floats whose exponents share
// their high bits span 24 + 15 bits, so a double adds a batch of them exactly.
template <typename T>
void add_batch(ExactSum<T>& sum, const float* terms, int64_t count) {
  constexpr int kBins = 16;
  constexpr int kExponentsPerBin = 16;
  constexpr int kBinShift = Format<float>::kFractionBits + 4;
  double bins[2][kBins] = {};  // Two, so that an addition need not wait for the last.
  const bool binned = count >= kBins;
  for (int64_t i = 0; binned && i < count; ++i) {
    bins[i & 1][(to_bits(terms[i]) >> kBinShift) % kBins] += terms[i];
  }
  if (!binned || !is_finite(bins[0][kBins - 1] + bins[1][kBins - 1])) {
    for (int64_t i = 0; i < count; ++i) sum.add(round_to<T>(terms[i]));
    return;
  }
  for (int bin = 0; bin < kBins; ++bin) {
    const double total = bins[0][bin] + bins[1][bin];
    if (total == 0) continue;
    // The total is a whole number of 2^exponent.
    const int exponent =
        greater(bin * kExponentsPerBin - 1 + Format<float>::kQuantum, Format<T>::kQuantum);
    const auto scale = bit_cast<double>(static_cast<uint64_t>(Format<double>::kBias - exponent)
                                        << Format<double>::kFractionBits);
    const auto units = static_cast<int64_t>(total * scale);
    const int position = exponent - Format<T>::kQuantum;
    const int shift = position % kDigitBits;
    const int64_t high = units >> (kDigitBits - shift);
    int64_t* limbs = sum.limbs + position / kDigitBits;
    limbs[0] += static_cast<uint32_t>(units) << shift;
    limbs[1] += static_cast<uint32_t>(high);
    limbs[2] += high >> kDigitBits;
  }
  sum.additions += kBins;
  if (sum.additions >= ExactSum<T>::kAdditionsPerCarry) sum.carry();
}

inline void add_batch(ExactSum<double>& sum, const double* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum.add(terms[i]);
}

// Adds `terms` of the tile's outputs `members` to their sums.
template <typename T>
void add_exactly(const Tiling& tiling, const Tile& tile, const std::vector<int64_t>& members,
                 Range terms, ExactSum<T>* sums) {
  using Term = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const ReduceProblem& problem = tiling.problem;
  const int64_t stride = problem.reduced[0].stride;
  tiling.for_each_run(terms, [&](int64_t offset, int64_t, int64_t count) {
    for (int64_t start = 0; start < count; start += kRedoBatch) {
      const int64_t length = lesser(kRedoBatch, count - start);
      for (size_t m = 0; m < members.size(); ++m) {
        Term batch[kRedoBatch];
        const int64_t first = tile.offsets.in + members[m] * problem.kept[0].stride + offset;
        tiling.gather(first + start * stride, stride, length, /*casts=*/true, batch);
        add_batch(sums[m], batch, length);
      }
    }
  });
}

template <typename T>
void redo_unproved(const Tiling& tiling, const Tile& tile, int64_t divisor, BitsOf<T>* results) {
  std::vector<int64_t> members;
  for (int64_t i = 0; i < tile.width; ++i) {
    if (results[i] == kUnproved<T>) members.push_back(i);
  }
  const auto splits = static_cast<int>(tiling.plan.splits);
  std::vector<std::vector<ExactSum<T>>> sums(splits);
  run_workers(splits, [&](int split) {
    sums[split].resize(members.size());
    add_exactly(tiling, tile, members, share_of(tiling.problem.terms, splits, split),
                sums[split].data());
  });
  for (size_t m = 0; m < members.size(); ++m) {
    for (int split = 1; split < splits; ++split) sums[0][m].merge(sums[split][m]);
    results[members[m]] = to_bits(sums[0][m].round(divisor));
  }
}

}  // namespace torchops::cpu
