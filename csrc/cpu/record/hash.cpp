#include "cpu/record/hash.h"

#include <atomic>

#include "cpu/common/runtime.h"

namespace torchops::cpu {
namespace {

// As ATen's grain: where an operator ran in parallel, its tensors lie in several cores' caches.
constexpr int64_t kWordsPerThread = 1 << 15;

template <typename Word>
TORCHOPS_VECTORIZED uint64_t hash_range(const WordArray& array, int64_t begin, int64_t end) {
  const auto [size, stride, step] = array.dim[0];
  const uint32_t seed_step = seed_of_key(step) - seed_of_key(0);
  uint64_t sum = 0;
  for (int64_t along = begin % size; begin < end; along = 0) {
    const int64_t count = lesser(size - along, end - begin);
    const auto [offset, position] = array.place(begin);
    uint32_t seed = seed_of_key(position);
    const Word* const words = static_cast<const Word*>(array.data) + offset;
    if (stride == 1) {
      for (int64_t i = 0; i < count; ++i, seed += seed_step) sum += hash_term(words[i], seed);
    } else {
      for (int64_t i = 0; i < count; ++i, seed += seed_step) {
        sum += hash_term(words[i * stride], seed);
      }
    }
    begin += count;
  }
  return sum;
}

}  // namespace

uint64_t hash_words(const WordArray& array) {
  if (array.words == 0) return 0;
  const auto range = [&](int64_t begin, int64_t end) {
    if (array.word_bytes == 4) return hash_range<uint32_t>(array, begin, end);
    if (array.word_bytes == 2) return hash_range<uint16_t>(array, begin, end);
    return hash_range<uint8_t>(array, begin, end);
  };
  if (array.words < 2 * kWordsPerThread) return range(0, array.words);
  std::atomic<uint64_t> sum{0};
  parallel_for(array.words, kWordsPerThread,
               [&](int64_t begin, int64_t end) { sum += range(begin, end); });
  return sum;
}

}  // namespace torchops::cpu
