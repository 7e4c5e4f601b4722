#include "cpu/common/banded_sums.h"

#include <algorithm>
#include <array>

namespace torchops::cpu {
namespace {

using Bands = BandedSums::Bands;
constexpr int kBands = BandedSums::kBands;
constexpr int kBandBits = 40;
static_assert((kBands - 1) * kBandBits > Format<float>::kRangeBits);

// An addition moves a band by at most 2^39 + 1 units, and a carry leaves it within 2^39 of its
// bias. So it stays within 2^51 units of the bias, where its last place is one unit.
constexpr int64_t kAdditionsPerCarry = 2048;

// 1.5 × 2^52 units.
constexpr auto kBias = [] {
  std::array<double, kBands> bias{0x1.8p52 * 0x1p-149};
  for (int band = 1; band < kBands; ++band) {
    bias[band] = bias[band - 1] * static_cast<double>(int64_t{1} << kBandBits);
  }
  return bias;
}();

// Adds the nearest multiple of the band's unit, and returns the rest exactly (Dekker's FastTwoSum).
TORCHOPS_INLINE double deposit(double& band, double value) {
  const double before = band;
  band += value;
  return value - (band - before);
}

template <int64_t kSize>
TORCHOPS_INLINE void add_term(double (*bands)[kSize], int64_t i, double term) {
#pragma GCC unroll 8
  for (int band = kBands - 2; band >= 0; --band) term = deposit(bands[band][i], term);
}

// Each band's share without its bias. All but the last are at most half a unit of the next.
TORCHOPS_INLINE std::array<double, kBands> carried(const Bands& bands, int64_t i) {
  std::array<double, kBands> shares;
  double biased = bands[0][i];
#pragma GCC unroll 8
  for (int band = 0; band < kBands - 1; ++band) {
    const double share = biased - kBias[band];
    biased = bands[band + 1][i];
    shares[band] = deposit(biased, share);
  }
  shares[kBands - 1] = biased - kBias[kBands - 1];
  return shares;
}

TORCHOPS_VECTORIZED void fill_with_bias(Bands& bands, int64_t size) {
  for (int band = 0; band < kBands; ++band) std::fill_n(bands[band], size, kBias[band]);
}

TORCHOPS_WIDELY_VECTORIZED void add_each(Bands& bands, const float* terms, int64_t size) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) add_term(bands, i, terms[i]);
}

TORCHOPS_WIDELY_VECTORIZED void add_to_one(Bands& bands, int64_t sum, const float* terms,
                                           int64_t count) {
  constexpr int64_t kLanes = 16;
  alignas(64) double lanes[kBands - 1][kLanes];
  for (int band = 0; band < kBands - 1; ++band) {
    for (double& lane : lanes[band]) lane = kBias[band];
  }
  float last[kLanes] = {};
  for (int64_t done = 0; done < count; done += kLanes) {
    const float* step = terms + done;
    if (count - done < kLanes) {
      std::copy(step, terms + count, last);
      step = last;
    }
#pragma GCC unroll 1  // or it is unrolled before it can be vectorized
    for (int64_t i = 0; i < kLanes; ++i) add_term(lanes, i, step[i]);
  }
  for (int band = 0; band < kBands - 1; ++band) {
    double parts[4] = {};
    for (int64_t i = 0; i < kLanes; i += 4) {
#pragma GCC unroll 1
      for (int k = 0; k < 4; ++k) parts[k] += lanes[band][i + k] - kBias[band];
    }
    bands[band][sum] += (parts[0] + parts[2]) + (parts[1] + parts[3]);
  }
}

// Adds the shares from the top until an addition is inexact. Its error is a multiple of that band's
// unit, and so outweighs all below: the sum lies strictly between `total` and its neighbour on the
// error's side. The odd one of those two is the sum rounded to odd.
TORCHOPS_WIDELY_VECTORIZED void round_to_odd(const Bands& bands, int64_t size,
                                             Lanes<UpwardLane> lanes) {
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) {
    const std::array<double, kBands> shares = carried(bands, i);
    double total = shares[kBands - 1];
    double error = 0;
#pragma GCC unroll 8
    for (int band = kBands - 2; band >= 0; --band) {
      const uint64_t is_exact = error == 0 ? ~uint64_t{0} : 0;
      error += deposit(total, bit_cast<double>(to_bits(shares[band]) & is_exact));
    }
    const uint64_t is_inexact = error != 0 ? 1 : 0;
    const uint64_t is_smaller = ((to_bits(total) ^ to_bits(error)) >> 63) & is_inexact;
    const auto odd = bit_cast<double>((to_bits(total) - is_smaller) | is_inexact);
    lanes.store(i, {odd, -odd});
  }
}

}  // namespace

void BandedSums::clear(int64_t size) {
  size_ = size;
  additions_ = 0;
  fill_with_bias(bands_, size);
}

void BandedSums::make_room(int64_t additions) {
  additions_ += additions;
  if (additions_ <= kAdditionsPerCarry) return;
  for (int64_t i = 0; i < size_; ++i) {
    const std::array<double, kBands> shares = carried(bands_, i);
    for (int band = 0; band < kBands; ++band) bands_[band][i] = kBias[band] + shares[band];
  }
  additions_ = additions;
}

void BandedSums::add_row(const float* terms) {
  make_room(1);
  add_each(bands_, terms, size_);
}

void BandedSums::add_run(int64_t sum, const float* terms, int64_t count) {
  add_to_one(bands_, sum, terms, count);
}

void BandedSums::merge(const BandedSums& other) {
  make_room(1);
  for (int64_t i = 0; i < size_; ++i) {
    const std::array<double, kBands> shares = carried(other.bands_, i);
    for (int band = 0; band < kBands; ++band) bands_[band][i] += shares[band];
  }
}

// A rounding boundary of float32 has 25 bits, so its product with a divisor up to 2^27 is an even
// double, and the sum rounded to odd lies on the same side of that as the sum. For a larger divisor
// an odd double stands for everything between its neighbours.
void BandedSums::narrow_into(Lanes<UpwardLane> lanes, int64_t divisor) const {
  round_to_odd(bands_, size_, lanes);
  for (int64_t i = 0; divisor > int64_t{1} << 27 && i < size_; ++i) {
    const double sum = lanes.load(i).high;
    if ((to_bits(sum) & 1) != 0) lanes.store(i, {next_up(sum), next_up(-sum)});
  }
}

}  // namespace torchops::cpu
