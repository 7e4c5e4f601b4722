// Amax, Amin, Any, All, ArgMax and ArgMin on the CPU.
#include "core/problem/reduce_extreme.h"

#include "cpu/reduce/lanes.h"
#include "cpu/reduce/thresholds.h"

namespace torchops::cpu {
namespace {

template <typename Bits>
TORCHOPS_INLINE Bits largest_key(const ExtremeKeys<Bits>& keys, const Bits* data, int64_t count) {
  const Ordering<Bits>& ordering = keys.ordering;
  Bits largest = 0;
  if (!ordering.is_float()) {
    for (int64_t i = 0; i < count; ++i) {
      const Bits key =
          sizeof(Bits) == 1 ? keys.key(data[i]) : (data[i] & keys.mask) ^ ordering.flip;
      largest = greater(largest, key);
    }
    return largest;
  }
  // Ordering::key, with the test for NaN taken out of the loop so that it vectorizes.
  Bits magnitude = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto signs = static_cast<Bits>(-(data[i] >> (8 * sizeof(Bits) - 1)));
    largest = greater<Bits>(largest, data[i] ^ ordering.flip ^ (signs & ordering.flip_negative));
    magnitude = greater<Bits>(magnitude, data[i] & Ordering<Bits>::kMagnitude);
  }
  return magnitude > ordering.infinity ? Ordering<Bits>::kAll : largest;
}

template <typename Bits>
struct Extreme {
  using Element = Bits;
  using Arithmetic = UsualArithmetic;
  struct Lane {
    using Word = Bits;
    Bits key;
  };

  ExtremeKeys<Bits> keys;

  TORCHOPS_INLINE void add(Lane& lane, Bits element, int64_t) const {
    merge(lane, {keys.key(element)});
  }

  TORCHOPS_INLINE void merge(Lane& lane, Lane other) const {
    lane.key = greater(lane.key, other.key);
  }

  TORCHOPS_INLINE Lane reduce_run(const Bits* data, int64_t count, int64_t) const {
    return {largest_key(keys, data, count)};
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    const ReduceProblem& problem = tiling.problem;
    const int bytes = size_of(problem.out_type);
    for (int64_t i = 0; i < tile.width; ++i) {
      store_bits(problem.out, tile.offsets.out + i * problem.kept[0].out_stride, bytes,
                 keys.result(lanes.load(i).key));
    }
  }
};

// If the largest key is 0 then every term has it, and the identity's position is the right one.
template <typename Bits>
struct ArgExtreme {
  using Element = Bits;
  using Arithmetic = UsualArithmetic;
  struct Lane {
    using Word = uint64_t;
    uint64_t key, position;
  };

  ExtremeKeys<Bits> keys;

  TORCHOPS_INLINE void add(Lane& lane, Bits element, int64_t position) const {
    const uint64_t key = keys.key_with_position(element);
    lane.position = key > lane.key ? static_cast<uint64_t>(position) : lane.position;
    lane.key = greater(lane.key, key);
  }

  TORCHOPS_INLINE void merge(Lane& lane, const Lane& other) const {
    if (other.key > lane.key || (other.key == lane.key && other.position < lane.position)) {
      lane = other;
    }
  }

  // An integer follows from its key, so it need not be read again.
  TORCHOPS_VECTORIZED static void store_integers(Lanes<Lane> lanes, int64_t count, Bits flip,
                                                 Bits* values, int64_t* positions) {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      const Lane lane = lanes.load(i);
      values[i] = static_cast<Bits>(lane.key ^ flip);
      positions[i] = static_cast<int64_t>(lane.position);
    }
  }

  // A few 64-bit integers compare faster one at a time than in vectors.
  TORCHOPS_INLINE Lane first_largest_integer(const Bits* data, int64_t count,
                                             int64_t position) const {
    uint64_t largest = 0;
    int64_t place = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t key = data[i] ^ keys.ordering.flip;
      place = key > largest ? i : place;
      largest = greater(largest, key);
    }
    return {largest, static_cast<uint64_t>(position + place)};
  }

  // Finds the first chunk with the largest key, and then the term within it. Neither loop over
  // terms has a branch.
  TORCHOPS_INLINE Lane reduce_run(const Bits* data, int64_t count, int64_t position) const {
    if (sizeof(Bits) == 8 && !keys.ordering.is_float() &&
        count < thresholds::kCpuIntegerVectorMinTerms) {
      return first_largest_integer(data, count, position);
    }
    constexpr int64_t kChunk = sizeof(Bits) == 1 ? UINT8_MAX : 1024;
    Bits largest = 0;
    int64_t start = 0;
    for (int64_t chunk = 0; chunk < count; chunk += kChunk) {
      const Bits key =
          keys.with_equal_zeros(largest_key(keys, data + chunk, lesser(kChunk, count - chunk)));
      start = key > largest ? chunk : start;
      largest = greater(largest, key);
    }
    const Bits* chunk = data + start;
    const auto length = static_cast<Bits>(lesser(kChunk, count - start));
    Bits remaining = 0;  // from the first match to the chunk's end
    if (keys.is_ambiguous(largest)) {
      for (remaining = length; keys.key_with_position(chunk[length - remaining]) != largest;)
        --remaining;
    } else {
      const Bits value = keys.ordering.value(largest);
      Bits to_end = length;
      for (int64_t i = 0; i < static_cast<int64_t>(length); ++i, --to_end) {
        const bool matches = sizeof(Bits) == 1 ? keys.key(chunk[i]) == largest : chunk[i] == value;
        remaining = greater<Bits>(remaining, to_end & -static_cast<Bits>(matches));
      }
    }
    return {largest, static_cast<uint64_t>(position + start) + length - remaining};
  }

  void finish(const Tiling& tiling, const Tile& tile, Lanes<Lane> lanes) const {
    const ReduceProblem& problem = tiling.problem;
    const Axis across = problem.kept[0];
    const int64_t stride = problem.reduced[0].stride;
    const Bits* in = static_cast<const Bits*>(problem.in) + tile.offsets.in;
    Bits* values = static_cast<Bits*>(problem.out) + tile.offsets.out;
    int64_t* positions = problem.positions + tile.offsets.out;
    if (!keys.ordering.is_float() && across.out_stride == 1) {
      return store_integers(lanes, tile.width, keys.ordering.flip, values, positions);
    }
    for (int64_t i = 0; i < tile.width; ++i) {
      const auto position = static_cast<int64_t>(lanes.load(i).position);
      const Bits value = in[i * across.stride + position * stride];
      values[i * across.out_stride] = keys.is_bool ? lesser<Bits>(value, 1) : value;
      positions[i * across.out_stride] = position;
    }
  }
};

}  // namespace

void reduce_extreme(const Tiling& tiling) {
  visit_bits(tiling.problem.in_type, [&]<typename Bits>(Bits) {
    const auto keys = ExtremeKeys<Bits>::of(tiling.problem.reduction, tiling.problem.in_type);
    if (has_position(tiling.problem.reduction)) {
      return run_reducer(tiling, ArgExtreme<Bits>{keys}, /*casts=*/false);
    }
    run_reducer(tiling, Extreme<Bits>{keys}, /*casts=*/false);
  });
}

}  // namespace torchops::cpu
