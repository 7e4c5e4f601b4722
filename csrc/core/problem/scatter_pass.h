// One pass of a scatter that has little scratch. It keeps an accumulator for each output in a range
// of keys and columns, reads every index, and takes the updates that fall in its range.
//
// A pass is a few steps, each of them independent items that either device runs in any order.
#pragma once

#include "core/numeric/atomics.h"
#include "core/numeric/ordering.h"
#include "core/numeric/product_tree.h"
#include "core/numeric/slot_result.h"
#include "core/problem/strided_scatter.h"

namespace torchops {

enum class PassStep : uint8_t {
  Add,       // for each update of the chunk and strip of columns: joins the accumulators
  Pick,      // the same items, once every Add is done: finds the first update that has the extreme
  Carry,     // for each accumulator: makes room for another chunk
  ListKeys,  // for each update of the chunk: its key in the range, or else the range's size
  Multiply,  // for each output: continues its product with the chunk, grouped by those keys
  Finish,    // for each output: writes the result
};

struct PassSpan {
  int64_t first = 0, count = 0;
};

struct ScatterPass {
  // The columns of one item. Fewer would repeat the search for an update's key too often.
  static constexpr int64_t kStripColumns = 64;

  StridedScatter scatter;
  PassStep step = PassStep::Add;
  PassSpan keys, columns, chunk;
  // Updates to a busy slot would queue for its atomics, so a small range has several replicas of
  // its accumulators. Runs of `replica_run` items take them in turn.
  int64_t replicas = 1, replica_run = 1;
  void* accumulators = nullptr;  // (replicas, keys, columns), zeroed
  uint64_t* counts = nullptr;    // (replicas, keys), zeroed
  int32_t* chunk_keys = nullptr;
  Groups chunk_groups;
  const int32_t* fault = nullptr;  // CUDA only: nonzero after a bad index

  TORCHOPS_INLINE int64_t strips() const { return ceil_div(columns.count, kStripColumns); }
  TORCHOPS_INLINE int64_t outputs() const { return keys.count * columns.count; }
  TORCHOPS_INLINE bool has_failed() const { return fault != nullptr && *fault != 0; }

  // Updates are visited in the order of their groups, if they come with any.
  TORCHOPS_INLINE int64_t update_at(int64_t place) const {
    return scatter.groups.order ? scatter.groups.order[place] : place;
  }

  // The key of the update at `place`, counted from the range's first; keys.count if it is outside.
  TORCHOPS_INLINE int64_t key_at(int64_t place) const {
    const IntArray& offsets = scatter.groups.offsets;
    if (!offsets) {
      const int64_t key = scatter.key(place, [](const IndexFault&) {}) - keys.first;
      return key >= 0 && key < keys.count ? key : keys.count;
    }
    int64_t low = keys.first;
    int64_t high = keys.first + keys.count;
    if (place < offsets[low] || place >= offsets[high]) return keys.count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (offsets[middle] <= place ? low : high) = middle;
    }
    return low - keys.first;
  }

  template <typename T>
  TORCHOPS_INLINE const T* source_row(int64_t update) const {
    return scatter.src.row<T>(scatter.source_rows ? scatter.source_rows[update] : update);
  }

  template <typename T>
  TORCHOPS_INLINE T old_value(int64_t key, int64_t column) const {
    const StridedRows& self = scatter.self;
    return self.data == nullptr ? T{} : self.row<T>(key)[column * self.column_stride];
  }
};

// Floating-point sums and means.
template <typename T>
struct SumsInPasses {
  using Element = T;
  using Accumulator = ExactSum<T>;

  TORCHOPS_INLINE static T poison() { return computed_nan<T>(); }

  TORCHOPS_INLINE static void add(const ScatterPass& pass, Accumulator& sum, const T* row,
                                  int64_t update, int64_t column) {
    const T value = term(pass.scatter, row, update, column);
    if (!is_finite(value)) {
      atomic_or(sum.specials, special_flag(value));
      return;
    }
    const Digits<T> digits(value);
    int64_t* limbs = sum.limbs + digits.limb;
    atomic_add<int64_t>(limbs[0], digits.low);
    if constexpr (sizeof(T) == 8) {
      atomic_add<int64_t>(limbs[1], static_cast<uint32_t>(digits.high));
      atomic_add<int64_t>(limbs[2], digits.high >> kDigitBits);
    } else {
      atomic_add<int64_t>(limbs[1], digits.high);
    }
  }

  TORCHOPS_INLINE static void merge(const ScatterPass&, Accumulator& sum, Accumulator& other) {
    sum.carry();
    sum.merge(other);
  }

  TORCHOPS_INLINE static T result(const ScatterPass& pass, Accumulator& sum, T self, int64_t count,
                                  int64_t /*key*/, int64_t /*column*/) {
    const StridedScatter& scatter = pass.scatter;
    return slot_result(sum, self, count,
                       {scatter.include_self, scatter.reduce == ScatterReduce::Mean});
  }

 private:
  TORCHOPS_INLINE static T term(const StridedScatter& scatter, const T* row, int64_t update,
                                int64_t column) {
    const T element = row[column * scatter.src.column_stride];
    const auto scaled = [&](T value) {
      return scatter.alpha.real == 1 ? value
                                     : rounded_product(round_to<T>(scatter.alpha.real), value);
    };
    if (scatter.weights != nullptr) {
      return rounded_product(scaled(static_cast<const T*>(scatter.weights)[update]), element);
    }
    const T by_real = scaled(element);
    if (scatter.alpha.imag == 0) return by_real;
    const double by_imag =
        to_double(rounded_product(round_to<T>(scatter.alpha.imag), row[column ^ 1]));
    return round_to<T>(to_double(by_real) + (column % 2 == 0 ? -by_imag : by_imag));
  }
};

// Integer sums and means, extremes with and without positions, and Set.
template <typename Bits>
struct BitsInPasses {
  using Element = Bits;
  struct Accumulator {
    uint64_t value;   // a wrapping sum, or the largest Ordering key
    uint64_t winner;  // the last update for Set, and the complement of the first for a position
  };

  Ordering<Bits> ordering;
  bool adds, is_signed;

  TORCHOPS_INLINE Bits poison() const { return ordering.nan; }

  TORCHOPS_INLINE void add(const ScatterPass& pass, Accumulator& accumulator, const Bits* row,
                           int64_t update, int64_t column) const {
    const StridedScatter& scatter = pass.scatter;
    if (scatter.reduce == ScatterReduce::Set) {
      atomic_max(accumulator.winner, update);
      return;
    }
    const auto term = static_cast<Bits>(row[column * scatter.src.column_stride] *
                                        static_cast<uint64_t>(scatter.integer_alpha));
    if (adds) {
      atomic_add<uint64_t>(accumulator.value, term);
    } else if (pass.step == PassStep::Add) {
      atomic_max(accumulator.value, rank(scatter, term));
    } else if (accumulator.value == rank(scatter, term)) {
      atomic_max(accumulator.winner, ~update);
    }
  }

  TORCHOPS_INLINE void merge(const ScatterPass&, Accumulator& into, Accumulator& other) const {
    into.value = adds ? into.value + other.value : greater(into.value, other.value);
    into.winner = greater(into.winner, other.winner);
  }

  TORCHOPS_INLINE Bits result(const ScatterPass& pass, Accumulator& accumulator, Bits self,
                              int64_t count, int64_t key, int64_t column) const {
    const StridedScatter& scatter = pass.scatter;
    const auto value = static_cast<Bits>(accumulator.value);
    const auto element_of = [&](int64_t update) {
      return pass.source_row<Bits>(update)[column * scatter.src.column_stride];
    };
    if (scatter.reduce == ScatterReduce::Set) return element_of(accumulator.winner);
    if (adds) {
      const SumRule rule{scatter.include_self, scatter.reduce == ScatterReduce::Mean};
      return integer_slot_result(value, self, count, rule, is_signed);
    }
    const bool self_wins = scatter.include_self && rank(scatter, self) >= value;
    if (scatter.positions == nullptr)
      return ordering.value(self_wins ? rank(scatter, self) : value);
    if (self_wins) return self;
    const auto update = static_cast<int64_t>(~accumulator.winner);
    scatter.positions[key * scatter.width + column] = update / scatter.inner % scatter.length;
    return element_of(update);
  }

 private:
  TORCHOPS_INLINE Bits rank(const StridedScatter& scatter, Bits value) const {
    return scatter.positions != nullptr ? ordering.key_with_equal_zeros(value)
                                        : ordering.key(value);
  }
};

// Products, which need the updates in order.
template <typename T>
struct ProductsInPasses {
  using Element = T;
  using Accumulator = ProductTree<T>;

  TORCHOPS_INLINE static T poison() {
    if constexpr (std::is_integral_v<T>) {
      return 0;
    } else if constexpr (kIsFloat<T>) {
      return computed_nan<T>();
    } else {
      return {computed_nan<decltype(T::real)>(), computed_nan<decltype(T::real)>()};
    }
  }

  TORCHOPS_INLINE static void multiply(const ScatterPass& pass, int64_t output) {
    const int64_t key = output / pass.columns.count;
    const int64_t column = pass.columns.first + output % pass.columns.count;
    Accumulator& tree = static_cast<Accumulator*>(pass.accumulators)[output];
    if (pass.chunk.first == 0 && pass.scatter.include_self) {
      tree.push(Product<T>::widen(pass.old_value<T>(pass.keys.first + key, column)));
    }
    const auto& [offsets, order] = pass.chunk_groups;
    for (int64_t i = offsets[key]; i < offsets[key + 1]; ++i) {
      const T* row = pass.source_row<T>(pass.update_at(pass.chunk.first + order[i]));
      tree.push(Product<T>::widen(row[column * pass.scatter.src.column_stride]));
    }
    if (column == pass.columns.first) pass.counts[key] += offsets[key + 1] - offsets[key];
  }

  TORCHOPS_INLINE static T result(const ScatterPass&, Accumulator& tree, T /*self*/,
                                  int64_t /*count*/, int64_t /*key*/, int64_t /*column*/) {
    return Product<T>::round(tree.root());
  }
};

// One step of a pass, for for_each().
template <typename Reducer>
struct PassItems {
  using Element = typename Reducer::Element;
  using Accumulator = typename Reducer::Accumulator;
  static constexpr bool kNeedsOrder = std::is_same_v<Reducer, ProductsInPasses<Element>>;

  ScatterPass pass;
  Reducer reducer;

  TORCHOPS_INLINE void operator()(int64_t item) const {
    if (pass.step == PassStep::Finish) {
      finish(item);
    } else if (pass.step == PassStep::ListKeys) {
      pass.chunk_keys[item] = static_cast<int32_t>(
          pass.has_failed() ? pass.keys.count : pass.key_at(pass.chunk.first + item));
    } else if constexpr (kNeedsOrder) {
      Reducer::multiply(pass, item);
    } else if (pass.step != PassStep::Carry) {
      add(item);
    } else if constexpr (kIsFloat<Element>) {
      accumulators()[item].carry();
    }
  }

 private:
  TORCHOPS_INLINE Accumulator* accumulators() const {
    return static_cast<Accumulator*>(pass.accumulators);
  }

  TORCHOPS_INLINE void add(int64_t item) const {
    if (pass.has_failed()) return;
    const int64_t strips = pass.strips();
    const int64_t place = pass.chunk.first + (strips == 1 ? item : item / strips);
    int64_t key = pass.key_at(place);
    if (key == pass.keys.count) return;
    if (pass.replicas > 1) key += item / pass.replica_run % pass.replicas * pass.keys.count;

    const int64_t begin = strips == 1 ? 0 : item % strips * ScatterPass::kStripColumns;
    const int64_t end = lesser(begin + ScatterPass::kStripColumns, pass.columns.count);
    if (begin == 0 && pass.step == PassStep::Add) atomic_add<uint64_t>(pass.counts[key], 1);
    const int64_t update = pass.update_at(place);
    const Element* row = pass.source_row<Element>(update);
    for (int64_t column = begin; column < end; ++column) {
      reducer.add(pass, accumulators()[key * pass.columns.count + column], row, update,
                  pass.columns.first + column);
    }
  }

  TORCHOPS_INLINE void finish(int64_t output) const {
    const StridedScatter& scatter = pass.scatter;
    const int64_t local_key = output / pass.columns.count;
    const int64_t key = pass.keys.first + local_key;
    const int64_t column = pass.columns.first + output % pass.columns.count;
    if (scatter.positions != nullptr) {
      scatter.positions[key * scatter.width + column] = scatter.length;
    }
    auto count = static_cast<int64_t>(pass.counts[local_key]);
    Accumulator& total = accumulators()[output];
    if constexpr (!kNeedsOrder) {
      for (int64_t replica = 1; replica < pass.replicas; ++replica) {
        count += static_cast<int64_t>(pass.counts[replica * pass.keys.count + local_key]);
        reducer.merge(pass, total, accumulators()[replica * pass.outputs() + output]);
      }
    }
    if (count == 0 && scatter.in_place) return;
    Element& out = scatter.out.row<Element>(key)[column * scatter.out.column_stride];
    if (pass.has_failed()) {
      out = reducer.poison();
      return;
    }
    const auto self = pass.old_value<Element>(key, column);
    out = count == 0 ? self : reducer.result(pass, total, self, count, key, column);
  }
};

// Calls visitor(reducer) with the reducer of `scatter`.
template <typename Visitor>
decltype(auto) visit_pass_reducer(const StridedScatter& scatter, Visitor&& visitor) {
  using enum ScatterReduce;
  const ScatterReduce reduce = scatter.reduce;
  const DType dtype = scatter.dtype;
  if (reduce == Prod && dtype != DType::Bool) {
    const auto of_products = [&]<typename T>(T) { return visitor(ProductsInPasses<T>{}); };
    if (dtype == DType::Complex32) return of_products(Complex<Half>{});
    if (dtype == DType::Complex64) return of_products(Complex<float>{});
    if (dtype == DType::Complex128) return of_products(Complex<double>{});
    return is_floating(dtype) ? visit_float(dtype, of_products) : visit_bits(dtype, of_products);
  }
  const bool adds = reduce == Sum || reduce == Mean;
  if (adds && is_floating(dtype)) {
    return visit_float(dtype, [&]<typename T>(T) { return visitor(SumsInPasses<T>{}); });
  }
  return visit_bits(dtype, [&]<typename Bits>(Bits) {
    const bool largest = adds || reduce == Amax || reduce == ArgMax;
    return visitor(BitsInPasses<Bits>{Ordering<Bits>::of(dtype, largest),
                                      adds && dtype != DType::Bool, is_signed_integer(dtype)});
  });
}

}  // namespace torchops
