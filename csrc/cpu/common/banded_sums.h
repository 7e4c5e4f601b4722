// Exact sums of finite float32 or narrower terms that, unlike ExactSum, add and round in vectors.
//
// The range of float32 is cut into bands of 40 bits, and a double holds each band's share of a sum,
// as in Demmel and Nguyen's reproducible summation but with no band left out. The double carries a
// bias that fixes its last place at the band's unit, so adding a term to it keeps the term's bits
// in that band, and the addition's exact error goes on to the band below.
#pragma once

#include "cpu/common/upward.h"
#include "cpu/common/workers.h"

namespace torchops::cpu {

// Start with clear(). Use it inside parallel_for. A term that is not finite spoils its own sum
// only.
class BandedSums {
 public:
  // This many sums stay in the first-level cache.
  static constexpr int64_t kCapacity = 256;
  static constexpr int64_t kMaxRun = 512;
  // The last takes only carries.
  static constexpr int kBands = 8;
  using Bands = double[kBands][kCapacity + 8];  // Padded out of each other's cache sets.

  void clear(int64_t size);

  // Adds terms[i] to sum i.
  void add_row(const float* terms);

  // Adds `count` <= kMaxRun terms to each sum; terms_of(i) points to those of sum i.
  template <typename TermsOf>
  void add_runs(int64_t count, TermsOf terms_of) {
    make_room(count);
    for (int64_t i = 0; i < size_; ++i) add_run(i, terms_of(i), count);
  }

  // fill(sums, piece) clears `sums`, each time to the same size, and adds one piece of the terms.
  // Several pieces are added in parallel.
  template <typename Fill>
  void set_to_sum_of(int pieces, const Fill& fill) {
    if (pieces == 1) return fill(*this, 0);
    const Buffer<BandedSums> later(pieces - 1);
    run_workers(pieces, [&](int piece) { fill(piece == 0 ? *this : later[piece - 1], piece); });
    for (int piece = 1; piece < pieces; ++piece) merge(later[piece - 1]);
  }

  // As round_lanes(). Only the mean of more than 2^27 terms may stay unproved.
  template <typename T>
  bool round(int64_t divisor, BitsOf<T>* results) const {
    alignas(64) double words[Lanes<UpwardLane>::words_for(kCapacity)];
    const Lanes<UpwardLane> lanes{words, Lanes<UpwardLane>::stride_for(kCapacity)};
    narrow_into(lanes, divisor);
    return round_lanes<T>(lanes, size_, divisor, results);
  }

 private:
  void merge(const BandedSums& other);
  void make_room(int64_t additions);
  void add_run(int64_t sum, const float* terms, int64_t count);
  void narrow_into(Lanes<UpwardLane> lanes, int64_t divisor) const;

  alignas(64) Bands bands_;
  int64_t size_;
  int64_t additions_;  // to each sum, since the last carry
};

}  // namespace torchops::cpu
