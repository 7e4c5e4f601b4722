// The hash of a tensor: the sum, modulo 2^64, of each word times a key made from its position in
// row-major order. A sum may be taken in any order, so layout and device do not matter. It is part
// of the trace format.
//
// A word and a key are both below 2^32 and the key is not 0, so a change to one word always changes
// the sum. Changes to several cancel only by chance, about once in 2^31.
#pragma once

#include "core/numeric/portable.h"

namespace torchops {

// Linear, so a loop can step from one seed to the next with an addition.
TORCHOPS_INLINE uint32_t seed_of_key(uint32_t position) {
  return position * 0x9E3779B1U + 0x7F4A7C15U;
}

TORCHOPS_INLINE uint64_t hash_term(uint32_t word, uint32_t seed) {
  const uint32_t key = (seed ^ seed >> 15) * 0x85EBCA6BU;
  return uint64_t{word} * ((key ^ key >> 13) | 1U);
}

// A tensor's elements as words of 1, 2 or 4 bytes. A wider element is several words of 4.
struct WordArray {
  static constexpr int kMaxDims = 5;

  struct Dim {
    int64_t size, stride;  // in words
    uint32_t step;         // of the position, which wraps around
  };
  struct Place {
    int64_t offset;
    uint32_t position;
  };

  const void* data = nullptr;
  int64_t words = 0;
  int word_bytes = 4;
  int dims = 0;
  Dim dim[kMaxDims] = {};  // the fastest first

  // Of the word that is visited `index`th.
  template <typename Index>
  TORCHOPS_INLINE Place place(Index index) const {
    Place result{0, 0};
    for (int d = 0; d < dims; ++d) {
      const auto size = static_cast<Index>(dim[d].size);
      const Index rest = d + 1 < dims ? index / size : 0;
      const Index along = index - rest * size;
      result.offset += static_cast<int64_t>(along) * dim[d].stride;
      result.position += static_cast<uint32_t>(along) * dim[d].step;
      index = rest;
    }
    return result;
  }
};

}  // namespace torchops
