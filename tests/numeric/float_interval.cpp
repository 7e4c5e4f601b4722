// FloatInterval on the host, where no operator uses it, for test_float_interval.py.
#include "core/numeric/float_interval.h"

#include <span>
#include <utility>

#include "core/numeric/running_sum.h"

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

// Of the terms as T. The subtraction of `approximate` lays the total's low bits bare.
template <typename T>
bool cascade_remainder(std::span<const float> terms, float approximate, float& result) {
  FloatCascade<T> cascade{};
  for (const float term : terms) cascade.add(round_number_to<T>(term));
  ExactSum<T> sum{};
  if (!cascade.try_add_to(sum)) return false;
  sum.add(round_number_to<T>(-approximate));
  result = to_float(sum.round());
  return true;
}

}  // namespace

extern "C" bool cascade_sum(const float* terms, size_t size, float approximate, int precision,
                            float* result) {
  if (precision == 8) return cascade_remainder<BFloat16>({terms, size}, approximate, *result);
  if (precision == 11) return cascade_remainder<Half>({terms, size}, approximate, *result);
  return cascade_remainder<float>({terms, size}, approximate, *result);
}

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
