// FloatInterval on the host, where no operator uses it, for test_float_interval.py.
#include "core/numeric/float_interval.h"

#include <span>
#include <utility>

namespace {

using namespace torchops;

// Adds the terms in runs of `run`, which are then merged. Returns whether the result is proved.
template <typename T>
bool interval_result(std::span<const float> terms, size_t run, int64_t count, float& result) {
  FloatInterval<T> total{};
  FloatInterval<T> part{};
  for (size_t i = 0; i < terms.size(); ++i) {
    if (i % run == 0 && i > 0) total.merge(std::exchange(part, {}));
    if (i % 16 == 15) part.carry();
    part.add_real(terms[i]);
  }
  if (terms.size() > run) part.merge(total);
  T rounded{};
  const bool proved = count == 1 ? part.try_round(rounded) : part.try_round_mean(count, rounded);
  result = to_float(rounded);
  return proved;
}

}  // namespace

// `precision` is that of the result's type, in bits.
extern "C" bool interval_sum(const float* terms, size_t size, size_t run, int64_t count,
                             int precision, float* result) {
  if (precision == 8) return interval_result<BFloat16>({terms, size}, run, count, *result);
  if (precision == 11) return interval_result<Half>({terms, size}, run, count, *result);
  return interval_result<float>({terms, size}, run, count, *result);
}

extern "C" bool scaled_word(int64_t word, bool is_narrow, int exponent, float* result) {
  FloatInterval<float> sum{};
  if (is_narrow) {
    sum.add_scaled(static_cast<int32_t>(word), exponent);
  } else {
    sum.add_scaled(word, exponent);
  }
  return sum.try_round(*result);
}
