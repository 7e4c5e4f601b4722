#include "cpu/scatter/finish.h"

namespace torchops::cpu {
namespace {

template <bool kMean>
TORCHOPS_WIDELY_VECTORIZED bool round_doubles(Lanes<SumLane<double>> lanes, const double* start,
                                              int64_t count, int64_t divisor, uint64_t* results) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    SumLane<double> lane = lanes.load(i);
    lane.add(start[i]);
    double result;
    // A lane holds fewer terms than the limit; saying so takes a branch out of the loop.
    const bool proved =
        kMean ? lane.bounded().try_round_mean(lesser(divisor, kMaxBoundedCount), result)
              : lane.bounded().try_round(result);
    results[i] = proved ? to_bits(result) : kUnproved<double>;
  }
  // Within the loop above, this would stop GCC from vectorizing it. A NaN start is never proved.
  uint64_t failures = 0;
  for (int64_t i = 0; i < count; ++i) {
    failures |= results[i] == kUnproved<double> ? 1 : 0;
    failures |= to_bits(start[i]) == Format<double>::kSign ? 1 : 0;
  }
  return failures == 0;
}

// a + b, rounded once. A 16-bit sum may pass through float, which has more than twice its
// precision: the second rounding then changes nothing (Figueroa).
template <typename T>
TORCHOPS_INLINE BitsOf<T> rounded_sum(T a, T b) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_bits(round_to<Half>(to_float(a) + to_float(b)));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = rounded_sum(to_float(a), to_float(b));
    return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  } else {
    const T sum = a + b;
    return std::isnan(sum) ? Format<T>::kNan : to_bits(sum);
  }
}

template <typename T>
TORCHOPS_VECTORIZED void add_pairs(const T* self, const T* terms, int64_t count, T* out) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const BitsOf<T> sum = rounded_sum(self[i], terms[i]);
    const BitsOf<T> kept = to_bits(self[i]);
    const BitsOf<T> result = (to_bits(terms[i]) & Format<T>::kMagnitude) == 0 ? kept : sum;
    memcpy(out + i, &result, sizeof(T));
  }
}

}  // namespace

template <typename T>
void add_single_terms(const T* self, const T* terms, int64_t count, T* out) {
  add_pairs(self, terms, count, out);
}

template void add_single_terms(const Half*, const Half*, int64_t, Half*);
template void add_single_terms(const BFloat16*, const BFloat16*, int64_t, BFloat16*);
template void add_single_terms(const float*, const float*, int64_t, float*);
template void add_single_terms(const double*, const double*, int64_t, double*);

bool round_with_starts(Lanes<SumLane<double>> lanes, const double* start, int64_t count,
                       int64_t divisor, uint64_t* results) {
  return divisor > 1 ? round_doubles<true>(lanes, start, count, divisor, results)
                     : round_doubles<false>(lanes, start, count, 1, results);
}

}  // namespace torchops::cpu
