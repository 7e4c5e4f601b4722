// Sums weighted rows of a gradient into every channel of some adjacent pixels.
#pragma once

#include <vector>

#include "core/problem/sample_steps.h"
#include "cpu/common/sum_lanes.h"

// A function that is compiled for several instruction sets inlines only what it is told to.
#define TORCHOPS_INLINED_LAMBDA __attribute__((always_inline))

namespace torchops::cpu {

// A channel's results for this many pixels are written together, as whole cache lines.
inline constexpr int kPixelsPerRun = 32;

// One thread's accumulators. For use inside parallel_for.
template <typename T>
class PixelSums {
 public:
  using Real = MathType<T>;

  PixelSums(int64_t channels, int64_t channel_stride);

  // for_each_term(i, visit) calls visit(row, weight) for each term of pixel i, where `row` is the
  // term's first channel. Writes the pixels [0, count) of each channel, `out_stride` apart.
  template <typename Terms>
  TORCHOPS_INLINE void sum_run(int count, Terms&& for_each_term, T* out, int64_t out_stride) {
    for (int i = 0; i < count; ++i) {
      for_each_term(i, [&](const T* row, Real weight) TORCHOPS_INLINED_LAMBDA {
        if (waiting_ == kBatch) add_batch();
        batch_[waiting_++] = {row, weight};
      });
      round_pixel(i);
      if (!unproved_.empty()) redo(i, for_each_term);
    }
    write_run(count, out, out_stride);
  }

 private:
  static constexpr int kBatch = 64;

  struct Term {
    const T* row;
    Real weight;
  };

  template <typename Terms>
  TORCHOPS_OUTLINE void redo(int i, Terms&& for_each_term) {
    for (const int64_t channel : unproved_) {
      ExactSum<Real> total{};
      for_each_term(i, [&](const T* row, Real weight) {
        total.add(weight * widened(row[channel * channel_stride_]));
      });
      results_[i * channels_ + channel] = sample::round_terms<T>(total);
    }
    unproved_.clear();
  }

  Lanes<SumLane<T>> lanes() const {
    return {words_.data(), Lanes<SumLane<T>>::stride_for(channels_)};
  }

  void add_batch();
  // Lists the channels that the intervals do not prove, and clears the lanes.
  void round_pixel(int i);
  void write_run(int count, T* out, int64_t out_stride) const;

  int64_t channels_, channel_stride_;
  Buffer<double> words_;
  Buffer<T> results_;  // (pixel, channel)
  std::vector<int64_t> unproved_;
  Term batch_[kBatch] = {};
  int waiting_ = 0;
};

}  // namespace torchops::cpu
