#include "cpu/sample/pixel_sums.h"

#include <algorithm>

namespace torchops::cpu {
namespace {

template <typename T, typename Term>
TORCHOPS_VECTORIZED void add_weighted_rows(Lanes<SumLane<T>> lanes, const Term* terms, int count,
                                           int64_t channels, int64_t stride) {
  // Rows with strides are few channels wide, and each sum stays in registers.
  if (stride != 1 || channels < kSampleVector) {
    for (int64_t c = 0; c < channels; ++c) {
      SumLane<T> lane = lanes.load(c);
      for (int i = 0; i < count; ++i) {
        lane.add_real(terms[i].weight * widened(terms[i].row[c * stride]));
      }
      lanes.store(c, lane);
    }
    return;
  }
  for (int i = 0; i < count; ++i) prefetch_row(terms[i].row, channels * int64_t{sizeof(T)});
  for (int i = 0; i < count; ++i) {
    const Term term = terms[i];
    TORCHOPS_INDEPENDENT
    for (int64_t c = 0; c < channels; ++c) {
      SumLane<T> lane = lanes.load(c);
      lane.add_real(term.weight * widened(term.row[c]));
      lanes.store(c, lane);
    }
  }
}

}  // namespace

template <typename T>
PixelSums<T>::PixelSums(int64_t channels, int64_t channel_stride)
    : channels_(channels),
      channel_stride_(channel_stride),
      words_(Lanes<SumLane<T>>::words_for(channels)),
      results_(kPixelsPerRun * channels) {
  lanes().fill(channels, {});
}

template <typename T>
void PixelSums<T>::add_batch() {
  add_weighted_rows<T>(lanes(), batch_, waiting_, channels_, channel_stride_);
  waiting_ = 0;
}

template <typename T>
void PixelSums<T>::round_pixel(int i) {
  T* const results = &results_[i * channels_];
  if (waiting_ == 0) {
    std::fill_n(results, channels_, T{});
    return;
  }
  add_batch();
  const Lanes<SumLane<T>> sums = lanes();
  for (int64_t c = 0; c < channels_; ++c) {
    if (!sums.load(c).bounded().try_round(results[c])) unproved_.push_back(c);
    sums.store(c, {});
  }
}

template <typename T>
void PixelSums<T>::write_run(int count, T* out, int64_t out_stride) const {
  for (int64_t c = 0; c < channels_; ++c) {
    for (int i = 0; i < count; ++i) out[c * out_stride + i] = results_[i * channels_ + c];
  }
}

template class PixelSums<Half>;
template class PixelSums<BFloat16>;
template class PixelSums<float>;
template class PixelSums<double>;

}  // namespace torchops::cpu
