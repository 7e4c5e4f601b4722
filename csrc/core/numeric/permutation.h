// The permutation of a size and a key. Unlike a threshold, every constant here decides results,
// and none may change. docs/randperm.md gives the definition and the evidence for it.
#pragma once

#include "core/numeric/random_words.h"

namespace torchops {

inline constexpr int64_t kMaxPermutationSize = int64_t{1} << 62;

// Up to this size, a Fisher-Yates shuffle: Feistel networks are weak on small domains.
inline constexpr int kMaxShuffledSize = 1024;

// Step i of the shuffle is a[i] = a[j], a[j] = i. This is its j, exactly uniform on [0, i] by
// rejection (Lemire, 2019). `block` is words.block(i / 4), which four steps share.
TORCHOPS_INLINE uint32_t swap_target(const RandomWords& words, Words block, uint32_t step) {
  const uint32_t choices = step + 1;
  for (uint32_t attempt = 1;; ++attempt) {
    const uint64_t scaled = uint64_t{block[step % 4]} * choices;
    if (low_word(scaled) >= choices || low_word(scaled) >= (0U - choices) % choices) {
      return high_word(scaled);
    }
    block = words.block(step / 4, attempt);
  }
}

inline constexpr int kMaxFeistelRounds = 24;

// A pair of rounds shrinks the network's bias by about the square root of the size, so small
// sizes need more. So do the largest, whose wide halves the round function mixes less well.
constexpr int feistel_rounds(int64_t size) {
  return size > int64_t{1} << 19 && size <= int64_t{1} << 32 ? 12 : kMaxFeistelRounds;
}

// A bijection on a near-square grid of at least `size` cells, in the manner of Black and Rogaway
// (2002). Rounds add instead of xor, which would reach even permutations only.
class FeistelNetwork {
 public:
  // The pair of rounds p takes keys[p], which is block p of the random words.
  TORCHOPS_INLINE FeistelNetwork(uint64_t size, int rounds, bool inverse, const Words* keys)
      : size_(size),
        column_bits_(bit_width(size - 1) / 2),
        column_mask_((1U << column_bits_) - 1),
        rows_(low_word((size - 1) >> column_bits_) + 1),
        pairs_(rounds / 2),
        inverse_(inverse),
        keys_(keys) {}

  // Maps cells to cells. The lanes are independent, to fill vector units and hide latency.
  template <int kLanes>
  TORCHOPS_INLINE void map(uint64_t (&cells)[kLanes]) const {
    uint32_t rows[kLanes];
    uint32_t columns[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = low_word(cells[lane] >> column_bits_);
      columns[lane] = low_word(cells[lane]) & column_mask_;
    }
    if (inverse_) {
      for (int pair = pairs_ - 1; pair >= 0; --pair) {
        undo_pair(keys_[pair], rows, columns);
      }
    } else {
      for (int pair = 0; pair < pairs_; ++pair) {
        apply_pair(keys_[pair], rows, columns);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      cells[lane] = uint64_t{rows[lane]} * (column_mask_ + 1) + columns[lane];
    }
  }

  // Cycle walking: follows the image of a position until it is below the size. That ends, at the
  // position itself if not before. Less than one row lies past the size, so it seldom starts.
  TORCHOPS_INLINE uint64_t walk_into_range(uint64_t cell) const {
    uint64_t lane[1] = {cell};
    while (lane[0] >= size_) map(lane);
    return lane[0];
  }

 private:
  // Only the high bits, which the product mixes best, are used.
  TORCHOPS_INLINE static uint32_t hash(uint32_t value, uint32_t added, uint32_t flipped) {
    const uint32_t spread = value * 0x9E3779B1U + added;
    return (spread ^ (spread >> 16) ^ flipped) * 0x85EBCA6BU;
  }

  TORCHOPS_INLINE uint32_t column_shift(Words key, uint32_t row) const {
    return hash(row, key.x, key.y) >> (32 - column_bits_);
  }

  TORCHOPS_INLINE uint32_t row_shift(Words key, uint32_t column) const {
    return high_word(uint64_t{hash(column, key.z, key.w)} * rows_);
  }

  // A loop for each round keeps chains of dependent instructions short enough for a CPU to overlap.
  // With rows_ <= 2^31, whichever of a row's two candidates is not the residue is the larger.
  template <int kLanes>
  TORCHOPS_INLINE void apply_pair(Words key, uint32_t (&rows)[kLanes],
                                  uint32_t (&columns)[kLanes]) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      columns[lane] = (columns[lane] + column_shift(key, rows[lane])) & column_mask_;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t row = rows[lane] + row_shift(key, columns[lane]);
      rows[lane] = lesser(row, row - rows_);
    }
  }

  template <int kLanes>
  TORCHOPS_INLINE void undo_pair(Words key, uint32_t (&rows)[kLanes],
                                 uint32_t (&columns)[kLanes]) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t row = rows[lane] - row_shift(key, columns[lane]);
      rows[lane] = lesser(row, row + rows_);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      columns[lane] = (columns[lane] - column_shift(key, rows[lane])) & column_mask_;
    }
  }

  uint64_t size_;
  int column_bits_;
  uint32_t column_mask_, rows_;
  int pairs_;
  bool inverse_;
  const Words* keys_;
};

}  // namespace torchops
