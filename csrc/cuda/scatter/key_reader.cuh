// Reads an index of any layout as checked keys.
#pragma once

#include "core/numeric/divisor.h"
#include "core/problem/index_fault.h"
#include "core/problem/scatter.h"

namespace torchops::cuda {

// A thread's share of a range: the items first + i × step for which i × step < count.
// Loading the range's last item in place of those past its end needs no predicates, so that all
// of a batch's loads are in flight before the first is used.
struct Batch {
  int64_t first;
  int step;
  int count;

  __device__ __forceinline__ Batch(int64_t first, int step, int64_t end)
      : first(first),
        step(step),
        count(static_cast<int>(lesser<int64_t>(end - first, INT32_MAX))) {}

  __device__ __forceinline__ bool has(int i) const { return i * step < count; }

  // From `first` to what is loaded for item i. Needs has(0).
  __device__ __forceinline__ int distance(int i) const { return lesser(i * step, count - 1); }
};

// first + steps × step_bytes. In PTX, because the compiler would hoist the widening and multiply in
// 64 bits.
template <typename T>
__device__ __forceinline__ T* advance(T* first, int steps, int step_bytes) {
  T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(steps), "r"(step_bytes), "l"(first));
  __builtin_assume(__isGlobal(address));
  return address;
}

// For memory that no kernel in flight writes.
template <typename T>
__device__ __forceinline__ T load_at(const T* first, int steps, int step_bytes) {
  return bit_cast<T>(__ldg(reinterpret_cast<const BitsOf<T>*>(advance(first, steps, step_bytes))));
}

// items[i] = array[place(i)], with one test of the array's type.
template <int kCount, typename Place>
__device__ __forceinline__ void look_up(IntArray array, int64_t (&items)[kCount], Place place) {
  const auto fill = [&](const auto* entries) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) items[i] = entries[place(i)];
  };
  if (array.wide) {
    fill(static_cast<const int64_t*>(array.data));
  } else {
    fill(static_cast<const int32_t*>(array.data));
  }
}

class KeyReader {
 public:
  static constexpr int kBestBatch = 8;

  explicit KeyReader(const ScatterIndex& index)
      : index_(index),
        by_inner_(index.inner),
        by_length_(index.length),
        has_plain_rows_(index.inner == 1 && index.length_stride < INT32_MAX / 8),
        fits_32_bits_(greater(greater(index.updates(), index.keys()),
                              index.outer * index.outer_stride +
                                  index.length * index.length_stride +
                                  index.inner * index.inner_stride) < INT32_MAX),
        step_bytes_(static_cast<int>(index.length_stride * (index.values.wide ? 8 : 4))) {}

  __device__ __forceinline__ const ScatterIndex& index() const { return index_; }

  __device__ __forceinline__ int64_t value(int64_t update) const {
    return index_.values[place(update).offset];
  }

  __device__ __forceinline__ bool is_bad(int64_t value) const {
    return static_cast<uint64_t>(value) >= static_cast<uint64_t>(index_.slots);
  }

  // The update's coordinate along the scattered dim.
  __device__ __forceinline__ int64_t position(int64_t update) const {
    const int64_t row = by_inner_.divide(update);
    return row - by_length_.divide(row) * index_.length;
  }

  __device__ __forceinline__ IndexFault fault(const char* op, int64_t update,
                                              int64_t lowest = 0) const {
    return {op, FaultKind::Index, value(update), update, lowest, index_.slots};
  }

  // -1 for a bad index.
  __device__ __forceinline__ int64_t key(int64_t update) const {
    const Place<int64_t> found = place(update);
    const int64_t value = index_.values[found.offset];
    return is_bad(value) ? -1 : found.base + value * index_.inner;
  }

  // Calls body(keys) with the quickest of the two readers below that can read [begin, end).
  // Each gives the keys of a batch that is not empty, less `origin` and modulo Key's range; if an
  // index is bad, it returns false and arbitrary keys. A caller's whole loop belongs in `body`, so
  // that the general reader does not take the quick one's registers.
  template <typename Body>
  __device__ __forceinline__ void visit(int64_t begin, int64_t end, int64_t origin,
                                        Body body) const {
    const int64_t outer = by_length_.divide(begin);
    const int64_t row_begin = outer * index_.length;
    if (has_plain_rows_ && end <= row_begin + index_.length) {
      body(InOneRow{*this, outer * index_.outer_stride - row_begin * index_.length_stride,
                    outer * index_.slots - origin});
    } else {
      body(Anywhere{*this, origin});
    }
  }

  // One batch, for a kernel that has no loop.
  template <typename Key, int kCount>
  __device__ __forceinline__ bool read(const Batch& batch, Key (&keys)[kCount]) const {
    bool good;
    visit(batch.first, batch.first + batch.distance(kCount - 1) + 1, 0,
          [&](const auto& reader) { good = reader.read(batch, keys); });
    return good;
  }

  struct InOneRow {
    const KeyReader& reader;
    int64_t offset;  // update u has its index value at offset + u × length_stride
    int64_t base;    // the key of slot 0 in this row, less the origin

    template <typename Key, int kCount>
    __device__ __forceinline__ bool read(const Batch& batch, Key (&keys)[kCount]) const {
      const ScatterIndex& index = reader.index_;
      bool bad = false;
      const auto read_from = [&](const auto* values) {
        const auto* first = values + offset + batch.first * index.length_stride;
        std::remove_cvref_t<decltype(*values)> loaded[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          loaded[i] = load_at(first, batch.distance(i), reader.step_bytes_);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          bad |= reader.is_bad(loaded[i]);
          keys[i] = static_cast<Key>(base) + static_cast<Key>(loaded[i]);
        }
      };
      if (index.values.wide) {
        read_from(static_cast<const int64_t*>(index.values.data));
      } else {
        read_from(static_cast<const int32_t*>(index.values.data));
      }
      return !bad;
    }
  };

  struct Anywhere {
    const KeyReader& reader;
    int64_t origin;

    template <typename Key, int kCount>
    __device__ __forceinline__ bool read(const Batch& batch, Key (&keys)[kCount]) const {
      return reader.fits_32_bits_ ? read_as<uint32_t, lesser(kCount, kBestBatch)>(batch, keys)
                                  : read_as<int64_t, lesser(kCount, 2)>(batch, keys);
    }

    template <typename Word, int kAtOnce, typename Key, int kCount>
    __device__ __forceinline__ bool read_as(const Batch& batch, Key (&keys)[kCount]) const {
      bool bad = false;
#pragma unroll
      for (int done = 0; done < kCount; done += kAtOnce) {
        Place<Word> places[kAtOnce];
        int64_t values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          places[i] = reader.place<Word>(batch.first + batch.distance(done + i));
        }
        look_up(reader.index_.values, values, [&](int i) { return places[i].offset; });
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          bad |= reader.is_bad(values[i]);
          const Word key = places[i].base + Word(values[i]) * Word(reader.index_.inner);
          keys[done + i] = static_cast<Key>(key - origin);
        }
      }
      return !bad;
    }
  };

 private:
  template <typename Word>
  struct Place {
    Word offset;  // of the update's value in the index
    Word base;    // the key that an index value of 0 would give
  };

  // Word is int64_t, or uint32_t if fits_32_bits_.
  template <typename Word>
  __device__ __forceinline__ Place<Word> place(Word update) const {
    const auto divide = [](Word dividend, const Divisor& by) -> Word {
      return sizeof(Word) == 4 ? by.divide_narrow(dividend) : by.divide(dividend);
    };
    const Word row = divide(update, by_inner_);
    const Word inner = update - row * Word(index_.inner);
    const Word outer = divide(row, by_length_);
    const Word along = row - outer * Word(index_.length);
    return {outer * Word(index_.outer_stride) + along * Word(index_.length_stride) +
                inner * Word(index_.inner_stride),
            outer * Word(index_.slots * index_.inner) + inner};
  }

  ScatterIndex index_;
  Divisor by_inner_, by_length_;
  bool has_plain_rows_, fits_32_bits_;
  int step_bytes_;
};

}  // namespace torchops::cuda
