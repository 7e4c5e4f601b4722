#include "cpu/common/upward.h"

#include "core/numeric/reciprocal_mean.h"

namespace torchops::cpu {
namespace {

// BoundedSum::try_round without a branch, for the means that need no division and for sums.
template <bool kMean, typename T>
TORCHOPS_WIDELY_VECTORIZED bool round_ends(Lanes<UpwardLane> lanes, int64_t count, double divisor,
                                           BitsOf<T>* results) {
  const double reciprocal = 1 / divisor;
  BitsOf<T> failures = 0;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    BoundedSum<T> sum = lanes.load(i).bounded<T>();
    if constexpr (kMean) sum = mean_interval(sum, divisor, reciprocal);
    const BitsOf<T> high = to_bits(round_number_to<T>(sum.high));
    const BitsOf<T> low = to_bits(round_number_to<T>(sum.low));
    // Equal ends may still be zeros of either sign.
    const BitsOf<T> is_open = sum.low < sum.high ? kUnproved<T> : 0;
    const BitsOf<T> failure = (low == high ? 0 : kUnproved<T>)&is_open;
    results[i] = (sum.high == sum.high ? high : Format<T>::kNan) | failure;
    failures |= failure;
  }
  return failures == 0;
}

// Rounds a double to bfloat16's precision, ties to even, whatever its exponent.
// An infinity stays as it is, and so does a NaN that came from bfloat16.
TORCHOPS_INLINE double to_bfloat16_precision(double value) {
  constexpr int kDropped = Format<double>::kFractionBits - Format<BFloat16>::kFractionBits;
  constexpr uint64_t kPlace = uint64_t{1} << kDropped;
  const uint64_t bits = to_bits(value);
  return bit_cast<double>((bits + (kPlace / 2 - 1) + ((bits >> kDropped) & 1)) & -kPlace);
}

// A sum needs less than round_number_to: it is a multiple of bfloat16's quantum, so where it is
// subnormal it is exact. Once it has the precision, it is the upper half of a float, or overflows.
TORCHOPS_WIDELY_VECTORIZED bool round_bfloat16_sums(Lanes<UpwardLane> lanes, int64_t count,
                                                    uint16_t* results) {
  uint32_t failures = 0;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const UpwardLane lane = lanes.load(i);
    const auto high = static_cast<float>(to_bfloat16_precision(lane.high));
    const auto negated_low = static_cast<float>(to_bfloat16_precision(lane.negated_low));
    const uint32_t failure = high > -negated_low ? ~0U : 0;
    const uint32_t bits = high == high ? to_bits(high) : Format<float>::kNan;
    results[i] = static_cast<uint16_t>((bits | failure) >> 16);
    failures |= failure;
  }
  return failures == 0;
}

}  // namespace

template <typename T>
bool round_lanes(Lanes<UpwardLane> lanes, int64_t count, int64_t divisor, BitsOf<T>* results) {
  if (divisor >= kReciprocalMaxCount) {
    const auto interval_of = [&](int64_t i) { return lanes.load(i).bounded<T>(); };
    return round_intervals<T>(interval_of, count, divisor, results);
  }
  if (divisor > 1) return round_ends<true, T>(lanes, count, static_cast<double>(divisor), results);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return round_bfloat16_sums(lanes, count, results);
  } else {
    return round_ends<false, T>(lanes, count, 1, results);
  }
}

template bool round_lanes<Half>(Lanes<UpwardLane>, int64_t, int64_t, uint16_t*);
template bool round_lanes<BFloat16>(Lanes<UpwardLane>, int64_t, int64_t, uint16_t*);
template bool round_lanes<float>(Lanes<UpwardLane>, int64_t, int64_t, uint32_t*);

}  // namespace torchops::cpu
