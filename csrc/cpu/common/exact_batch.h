// Adds terms to many ExactSums at about three times the speed of ExactSum::add: a batch of terms is
// cut into digits in vectors, and only the additions are scalar.
#pragma once

#include <span>

#include "core/numeric/exact_sum.h"

namespace torchops::cpu {

inline constexpr int64_t kExactBatch = 512;

// Nothing else may touch the sums while this lives.
template <typename T>
class ExactAdder {
 public:
  explicit ExactAdder(std::span<ExactSum<T>> sums) : sums_(sums) {}
  ExactAdder(const ExactAdder&) = delete;
  ExactAdder& operator=(const ExactAdder&) = delete;

  // Adds terms[i] to the sum numbered which[i], for `count` <= kExactBatch of them.
  void add(const int32_t* which, const T* terms, int64_t count);

  ~ExactAdder() { record_additions(); }

 private:
  void record_additions();

  std::span<ExactSum<T>> sums_;
  uint32_t additions_ = 0;  // at most this many to each sum, and not yet in its own count
};

}  // namespace torchops::cpu
