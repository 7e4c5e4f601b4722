// The threads that scan one chunk of a line, and how they walk it.
#pragma once

#include "core/numeric/divisor.h"
#include "cuda/common/launch.cuh"
#include "cuda/scan/plan.h"

namespace torchops::cuda {

inline constexpr int kScanThreads = 128;

struct ScanJob : ScanProblem {
  int lane_bits, words;
  int64_t chunk_length, chunks;
  int64_t* totals;
  int64_t launched_chunks;  // of each line
  Divisor by_inner, by_launched_chunks;

  Grid grid() const {
    return {dim3(ceil_div(count() * launched_chunks << lane_bits, kScanThreads)), kScanThreads};
  }
};

// A thread's terms of one step.
template <typename T>
struct alignas(lesser<size_t>(16, 8 * sizeof(T))) ScanItems {
  static constexpr int kCount = scan_items(sizeof(T));
  T values[kCount];
};

// Neighbouring teams take neighbouring lines, and then the next chunk. The teams of a warp stay in
// step, since shuffles among part of a warp are slow: every member function is for whole warps.
template <typename T>
struct Team {
  using Items = ScanItems<T>;
  static constexpr int kItems = Items::kCount;

  int lanes, lane;
  int64_t line, chunk;
  // From the chunk's first position on.
  Line<const T> terms;
  Line<T> prefixes;
  int length;  // 0 for a team past the last line

  __device__ __forceinline__ explicit Team(const ScanJob& job)
      : lanes(1 << job.lane_bits), lane(threadIdx.x & (lanes - 1)) {
    const int64_t team = (int64_t{blockIdx.x} * kScanThreads + threadIdx.x) >> job.lane_bits;
    const int64_t row = job.by_inner.divide(team);
    const int64_t k = team - row * job.inner;
    const int64_t o = job.by_launched_chunks.divide(row);
    chunk = o < job.outer ? row - o * job.launched_chunks : 0;
    line = o * job.inner + k;
    const int64_t begin = chunk * job.chunk_length;
    terms = {&job.input<T>(o, k)[begin], job.length_stride};
    prefixes = {&job.output<T>(o, k)[begin], job.inner};
    length = o < job.outer ? lesser(job.chunk_length, job.length - begin) : 0;
  }

  // Word w of the total of chunk c is total_of(c)[w].
  __device__ __forceinline__ Line<int64_t> total_of(const ScanJob& job, int64_t c) const {
    return {job.totals + line * job.words * (job.chunks - 1) + c, job.chunks - 1};
  }

  // Calls visit(position, items) for each step, with the next steps' loads in flight. Steps start
  // at an aligned output, so the first may begin before the chunk. Terms outside it are zeros.
  template <typename Visit>
  __device__ __forceinline__ void walk(Visit visit) const {
    constexpr int kStepsAhead = 3;
    const auto address = reinterpret_cast<uintptr_t>(prefixes.first);
    const int skew = prefixes.stride == 1 ? address % alignof(Items) / sizeof(T) : 0;
    const bool has_vectors =
        terms.stride == 1 && reinterpret_cast<uintptr_t>(terms.first - skew) % alignof(Items) == 0;
    const int step = lanes * kItems;
    int position = lane * kItems - skew;
    Items next = load(position, has_vectors);
#pragma unroll 1
    for (bool more = true; more; position += step) {
      const Items items = next;
      more = __any_sync(kAllLanes, position + step < length);
      if (more) next = load(position + step, has_vectors);
      if (const int ahead = position + kStepsAhead * step; has_vectors && ahead < length) {
        asm volatile("prefetch.global.L2 [%0];" : : "l"(terms.first + ahead));
      }
      visit(position, items);
    }
  }

  __device__ __forceinline__ void store(int position, const Items& items) const {
    if (position >= length) return;
    if (prefixes.stride == 1 && has_all(position)) {
      *reinterpret_cast<Words*>(prefixes.first + position) = bit_cast<Words>(items);
      return;
    }
    T* prefix = &prefixes[position];
#pragma unroll
    for (int i = 0; i < kItems; ++i, prefix += prefixes.stride) {
      if (has(position + i)) *prefix = items.values[i];
    }
  }

  // This thread's part of the chunk, if the lanes take a part each.
  __device__ __forceinline__ int64_t part_begin(int next = 0) const {
    return lesser<int64_t>((lane + next) * ceil_div(length, lanes), length);
  }
  __device__ __forceinline__ int64_t part_end() const { return part_begin(1); }

  // The `value` of the lane `distance` below, or this lane's own if there is none.
  template <typename Value>
  __device__ __forceinline__ Value from_below(const Value& value, int distance) const {
    return shuffle(value,
                   [&](uint32_t w) { return __shfl_up_sync(kAllLanes, w, distance, lanes); });
  }

  template <typename Value>
  __device__ __forceinline__ Value from_last(const Value& value) const {
    return shuffle(value, [&](uint32_t w) { return __shfl_sync(kAllLanes, w, lanes - 1, lanes); });
  }

  // The merge of this lane's `sum` with those of all lanes below.
  template <typename Sum>
  __device__ __forceinline__ Sum up_to_here(Sum sum) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= lanes) break;
      const Sum below = from_below(sum, distance);
      if (lane >= distance) sum.merge(below);
    }
    return sum;
  }

 private:
  // Whole words, which the compiler moves with the widest instructions.
  struct Words {
    std::conditional_t<sizeof(Items) == 8, uint2, uint4> at[ceil_div(sizeof(Items), 16)];
  };

  template <typename Value, typename Move>
  __device__ __forceinline__ static Value shuffle(const Value& value, Move move) {
    struct Parts {
      uint32_t at[sizeof(Value) / sizeof(uint32_t)];
    };
    auto parts = bit_cast<Parts>(value);
#pragma unroll
    for (uint32_t& word : parts.at) word = move(word);
    return bit_cast<Value>(parts);
  }

  __device__ __forceinline__ bool has(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(length);
  }

  __device__ __forceinline__ bool has_all(int position) const {
    return position >= 0 && position + kItems <= length;
  }

  __device__ __forceinline__ Items load(int position, bool has_vectors) const {
    Words words{};
    if (has_vectors && has_all(position)) {
      words = *reinterpret_cast<const Words*>(terms.first + position);
    } else if (position < length) {
      Items items{};
      const T* term = &terms[position];
#pragma unroll
      for (int i = 0; i < kItems; ++i, term += terms.stride) {
        if (has(position + i)) items.values[i] = *term;
      }
      words = bit_cast<Words>(items);
    }
    return bit_cast<Items>(words);
  }
};

}  // namespace torchops::cuda
