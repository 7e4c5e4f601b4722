// Reads an index of any type and layout as blocks of keys, so that no kernel depends on either.
#pragma once

#include <vector>

#include "core/problem/scatter.h"
#include "cpu/common/workers.h"

namespace torchops::cpu {

inline constexpr int64_t kKeyBlock = 512;

// The keys of the updates in `range`, at most kKeyBlock. False if an index is out of range.
bool read_keys(const ScatterIndex& index, Range range, int64_t* keys);

// Calls body(keys, block) for consecutive blocks of `range`. False if a bad index stopped it.
template <typename Body>
bool for_key_blocks(const ScatterIndex& index, Range range, Body&& body) {
  int64_t keys[kKeyBlock];
  for (int64_t first = range.begin; first < range.end; first += kKeyBlock) {
    const Range block{first, lesser(first + kKeyBlock, range.end)};
    if (!read_keys(index, block, keys)) return false;
    body(static_cast<const int64_t*>(keys), block);
  }
  return true;
}

// A stable, parallel partition of the updates into buckets of 2^shift consecutive keys.
class Partition {
 public:
  // The smallest shift that makes at most `buckets` buckets.
  static int shift_for(int64_t keys, int64_t buckets) { return bit_width((keys - 1) / buckets); }

  // Counts the updates of each bucket.
  Partition(const ScatterIndex& index, int shift, int workers);

  // False after a bad index; nothing else may be called then.
  bool is_valid() const { return is_valid_; }

  int64_t buckets() const { return buckets_; }
  Range keys_of(int64_t bucket) const {
    return {bucket << shift_, lesser((bucket + 1) << shift_, index_.keys())};
  }
  Range places_of(int64_t bucket) const { return {starts_[bucket], starts_[bucket + 1]}; }

  // Calls put(place, key, update) for each update. Call it once.
  template <typename Put>
  void distribute(const Put& put) {
    run_workers(workers_, [&](int worker) {
      const Range share = share_of(index_.updates(), workers_, worker);
      for_key_blocks(index_, share, [&](const int64_t* keys, Range block) {
        // Copies that no store can change, and a loop apart for the stores that miss the cache.
        const Put own_put = put;
        const int shift = shift_;
        int64_t* next = cursors_of(worker);
        int64_t places[kKeyBlock];
        for (int64_t i = 0; i < block.size(); ++i) places[i] = next[keys[i] >> shift]++;
        for (int64_t i = 0; i < block.size(); ++i) own_put(places[i], keys[i], block.begin + i);
      });
    });
  }

 private:
  // A cache line apart from the next worker's.
  int64_t* cursors_of(int worker) { return cursors_.data() + worker * (buckets_ + 8); }

  ScatterIndex index_;
  int shift_, workers_;
  int64_t buckets_;
  std::vector<int64_t> starts_, cursors_;
  bool is_valid_;
};

}  // namespace torchops::cpu
