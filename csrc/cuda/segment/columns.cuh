// The few columns of a row that one thread of a segment reduction takes, and how it moves them.
// Place is uint32_t if segments.fits_32_bits, else int64_t.
#pragma once

#include "cuda/scatter/key_reader.cuh"
#include "cuda/segment/plan.h"

namespace torchops::cuda {

template <typename T, int kCount>
struct Elements {
  T values[kCount];
};

template <typename T>
__device__ __forceinline__ T* row_at(T* first, int64_t row, int64_t stride) {
  return first + row * stride;
}

template <typename T>
__device__ __forceinline__ T* row_at(T* first, uint32_t row, int64_t stride) {
  return advance(first, row, static_cast<int>(stride) * static_cast<int>(sizeof(T)));
}

// One column, or aligned neighbours that move with one instruction.
template <typename T, int kCount, typename PlaceType>
class AdjacentColumns {
 public:
  using Value = T;
  using Place = PlaceType;
  static constexpr int kVector = kCount;
  using Row = Elements<T, kCount>;
  // Packed words, so that small elements take no register each while their load is in flight.
  using Raw =
      std::conditional_t<kCount == 1, T, std::conditional_t<sizeof(Row) == 16, uint4, uint2>>;
  static constexpr int kRowsInFlight = kCount == 1 && sizeof(Place) == 4 && sizeof(T) <= 4 ? 8 : 4;

  __device__ __forceinline__ explicit AdjacentColumns(Place first) : first_(first) {}

  // The columns of thread `lane`, where `lanes` threads share the columns [begin, end).
  __device__ __forceinline__ AdjacentColumns(Place lane, Place /*lanes*/, Place begin,
                                             Place /*end*/)
      : first_(begin + lane * kCount) {}

  __device__ __forceinline__ Place operator[](int i) const { return first_ + i; }
  __device__ __forceinline__ bool has(int) const { return true; }

  // The address of the thread's first column in row 0. The functions below take that address in
  // the row to move.
  __device__ __forceinline__ T* start(const Rows& rows) const {
    return static_cast<T*>(rows.data) + (kCount == 1 ? first_ * rows.column_stride : first_);
  }

  __device__ __forceinline__ Raw load(const T* from, const Rows&) const {
    return *reinterpret_cast<const Raw*>(from);
  }

  // For memory that no kernel in flight writes. Whole vectors that are read once bypass the nearest
  // cache, whose lines would otherwise limit the loads in flight.
  template <bool kIsReadOnce>
  __device__ __forceinline__ Raw load_constant(const T* from, const Rows&) const {
    if constexpr (kIsReadOnce && std::is_same_v<Raw, uint4>) {
      uint4 raw;
      asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(raw.x), "=r"(raw.y), "=r"(raw.z), "=r"(raw.w)
                   : "l"(from));
      return raw;
    } else if constexpr (kCount > 1) {
      return __ldg(reinterpret_cast<const Raw*>(from));
    } else if constexpr (sizeof(T) == alignof(T)) {
      return bit_cast<T>(__ldg(reinterpret_cast<const BitsOf<T>*>(from)));
    } else {
      return *from;
    }
  }

  __device__ __forceinline__ static Row unpack(const Raw& raw) { return bit_cast<Row>(raw); }

  __device__ __forceinline__ void store(T* to, const Rows&, const Row& row) const {
    *reinterpret_cast<Raw*>(to) = bit_cast<Raw>(row);
  }

 private:
  Place first_;
};

// For rows of any alignment and stride: every lanes-th column, so that a warp's loads still lie
// side by side. A row's length in bytes fits 31 bits. Columns past the end read as zeros.
template <typename T>
class SpacedColumns {
 public:
  using Value = T;
  using Place = uint32_t;
  static constexpr int kVector = geometry::spaced_vector(sizeof(T));
  using Row = Elements<T, kVector>;
  using Raw = Row;
  static constexpr int kRowsInFlight = sizeof(T) == 8 ? 2 : 4;

  __device__ __forceinline__ SpacedColumns(Place lane, Place lanes, Place begin, Place end)
      : first_(begin + lane), spacing_(lanes), left_(end - first_) {}

  __device__ __forceinline__ Place operator[](int i) const { return first_ + i * spacing_; }
  __device__ __forceinline__ bool has(int i) const { return i == 0 || i * spacing_ < left_; }

  __device__ __forceinline__ T* start(const Rows& rows) const {
    return row_at(static_cast<T*>(rows.data), first_, rows.column_stride);
  }

  __device__ __forceinline__ Raw load(const T* from, const Rows& rows) const {
    Row row{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (has(i)) row.values[i] = *at(from, rows, i);
    }
    return row;
  }

  template <bool>
  __device__ __forceinline__ Raw load_constant(const T* from, const Rows& rows) const {
    Row row{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (!has(i)) continue;
      row.values[i] = bit_cast<T>(__ldg(reinterpret_cast<const BitsOf<T>*>(at(from, rows, i))));
    }
    return row;
  }

  __device__ __forceinline__ static Row unpack(const Raw& raw) { return raw; }

  __device__ __forceinline__ void store(T* to, const Rows& rows, const Row& row) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (has(i)) *at(to, rows, i) = row.values[i];
    }
  }

 private:
  template <typename Element>
  __device__ __forceinline__ Element* at(Element* first, const Rows& rows, int i) const {
    return i == 0 ? first : row_at(first, i * spacing_, rows.column_stride);
  }

  Place first_, spacing_, left_;
};

}  // namespace torchops::cuda
