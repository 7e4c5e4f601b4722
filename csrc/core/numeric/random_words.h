// The random bits behind a permutation. They are part of the released interface.
#pragma once

#include "core/numeric/portable.h"

namespace torchops {

// Selects one permutation of each size. Stream 0 is the permutation "of the seed".
struct PermutationKey {
  uint64_t seed = 0, stream = 0;
};

struct alignas(16) Words {
  uint32_t x, y, z, w;

  TORCHOPS_INLINE uint32_t operator[](uint32_t i) const {
    return i < 2 ? (i == 0 ? x : y) : (i == 2 ? z : w);
  }
};

TORCHOPS_INLINE uint32_t low_word(uint64_t value) { return static_cast<uint32_t>(value); }
TORCHOPS_INLINE uint32_t high_word(uint64_t value) { return static_cast<uint32_t>(value >> 32); }

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
TORCHOPS_INLINE Words philox(Words counter, uint32_t key_low, uint32_t key_high) {
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.x;
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.z;
    counter = {high_word(second) ^ counter.y ^ key_low, low_word(second),
               high_word(first) ^ counter.w ^ key_high, low_word(first)};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// Blocks of four words, in any order. Each key and size has its own.
class RandomWords {
 public:
  // PyTorch runs Philox on the same seed with a thread number where the size stands here. The top
  // bit, which no thread number has, keeps these words apart from its random numbers.
  TORCHOPS_INLINE RandomWords(PermutationKey key, uint64_t size)
      : root_(philox({low_word(key.stream), high_word(key.stream), low_word(size),
                      high_word(size) | 0x80000000U},
                     low_word(key.seed), high_word(key.seed))) {}

  TORCHOPS_INLINE Words block(uint32_t index, uint32_t attempt = 0) const {
    return philox({index, attempt, root_.z, root_.w}, root_.x, root_.y);
  }

 private:
  Words root_;
};

}  // namespace torchops
