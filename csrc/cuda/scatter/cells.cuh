// Accumulators for tables in shared memory. They use integer atomics only, so any order of
// deposits gives the same value.
//
// A cell is kWords words that start as zeros, each in its own plane of the table, so that a
// lane's bank does not depend on which word it needs. One more word counts the updates if
// job.counts. Deposits note in a mask which words they may have touched, so that results need not
// read the rest. Tables merge into totals, which are cells of int64 words in global memory.
#pragma once

#include "cuda/scatter/job.cuh"

namespace torchops::cuda {

// Adds to a signed word, and returns 1 if it wrapped.
__device__ __forceinline__ int add_with_carry(int32_t* word, uint32_t digit) {
  const uint32_t old = atomicAdd(reinterpret_cast<uint32_t*>(word), digit);
  return static_cast<int32_t>(old + digit) < static_cast<int32_t>(old);
}

// Digits<T> of any term, and whether it is finite. A special term gets arbitrary digits.
struct ScaledTerm {
  int limb;
  uint32_t low;
  int64_t high;
  bool finite;
};

// For float32 and narrower this avoids the integer pipe, which bounds the table kernels. Halving
// lowers the exponent field to the term's position, whose top three bits are the limb. In units of
// that limb the term is an integer below 2^56, and scaling by powers of two reaches it exactly: the
// scale is applied in three factors, each in range, of which none underflows.
template <typename T>
__device__ __forceinline__ ScaledTerm scale_to_limb(T term) {
  if constexpr (sizeof(T) == 8) {
    const Digits<T> digits(term);
    return {digits.limb, digits.low, digits.high, is_finite(term)};
  } else {
    constexpr int kShift = -Format<T>::kQuantum;
    const float value = to_float(term);
    const uint32_t limb = std::is_same_v<T, Half> ? 0 : to_bits(fabsf(value) * 0.5F) >> 28;
    const auto root =
        from_bits<float>(((127 + kShift / 2) << 23) - limb * ((kDigitBits / 2) << 23));
    const int64_t units = __float2ll_rz(value * root * root * (1 + kShift % 2));
    return {static_cast<int>(limb), static_cast<uint32_t>(units), units >> kDigitBits,
            fabsf(value) < INFINITY};
  }
}

enum class Merge { Add, Or, Max };

// A fixed-point number over T's whole range, then the flags of the special terms.
template <typename T>
struct FloatSumCell {
  using Value = T;
  using Word = int32_t;
  static constexpr int kDigits = geometry::kCellDigits<T>;
  static constexpr int kWords = kDigits + 1;
  static constexpr int kDigitsPerBit = sizeof(T) == 8 ? 4 : 1;

  __device__ static Merge merge_of(int word) { return word == kDigits ? Merge::Or : Merge::Add; }

  // The flags count as used once any bit above those of the digits is set.
  __device__ static bool is_unused(int word, uint32_t used) {
    if (word >= kDigits) return word == kDigits && used >> ceil_div(kDigits, kDigitsPerBit) == 0;
    return (used >> (word / kDigitsPerBit) & 1) == 0;
  }

  // Words are signed and start in mid-range, so a carry rarely goes past the term's own digits.
  // It cannot leave the last word, which only overflows after 2^41 terms. A special term is added
  // like a large finite one, to save a branch: its flag overrides the sum.
  __device__ __forceinline__ void deposit(Word* cell, int plane, T term, uint32_t& used) const {
    const ScaledTerm scaled = scale_to_limb(term);
    used |= 3U << (scaled.limb / kDigitsPerBit);
    Word* word = cell + scaled.limb * plane;
    int64_t rest = scaled.high + add_with_carry(word, scaled.low);
    const auto add_rest = [&] {
      word += plane;
      rest = (rest >> kDigitBits) + add_with_carry(word, static_cast<uint32_t>(rest));
    };
    if constexpr (sizeof(T) == 8) add_rest();

    word += plane;
    const auto last = static_cast<uint32_t>(rest);
    const uint32_t old = atomicAdd(reinterpret_cast<uint32_t*>(word), last);
    const bool wrapped = static_cast<int32_t>((old ^ (old + last)) & (last ^ (old + last))) < 0;
    if (!wrapped && scaled.finite) return;

    used |= ~0U << (scaled.limb / kDigitsPerBit);
    if (!scaled.finite) atomicOr(cell + kDigits * plane, special_flag(term));
    rest = !wrapped ? 0 : static_cast<int32_t>(last) < 0 ? -1 : 1;
#pragma unroll 1
    while (rest != 0) add_rest();
  }

  // Words, of tables or of totals, are below 2^53, so each scaled word is exact or infinite.
  template <typename Stored>
  __device__ __forceinline__ T result(const Stored* cell, int plane, T self, int64_t count,
                                      SumRule rule, uint32_t used) const {
    FastSum<T> sum{};
#pragma unroll(sizeof(T) == 8 ? kDigitsPerBit : kDigits)
    for (int digit = 0; digit < kDigits; ++digit) {
      if (is_unused(digit, used)) continue;
      const Stored word = cell[digit * plane];
      const int exponent = Format<T>::kQuantum + digit * kDigitBits;
      if constexpr (sizeof(T) < 8) {
        sum.add_scaled(word, exponent);
      } else if (word != 0) {
        sum.add(ldexp(static_cast<double>(word), exponent));
      }
    }
    const bool has_specials = !is_unused(kDigits, used) && cell[kDigits * plane] != 0;
    T proved;
    if (!has_specials && try_slot_result(sum, self, count, rule, proved)) return proved;
    return exact_result(cell, plane, self, count, rule);
  }

  template <typename Stored>
  __device__ __noinline__ static T exact_result(const Stored* cell, int plane, T self,
                                                int64_t count, SumRule rule) {
    ExactSum<T> sum{};
    add_to(sum, cell, plane);
    return slot_result(sum, self, count, rule);
  }

  // Makes no carries, so a few hundred cells at most.
  template <typename Stored>
  __device__ __forceinline__ static void add_to(ExactSum<T>& sum, const Stored* cell, int plane) {
    for (int digit = 0; digit < kDigits; ++digit) sum.limbs[digit] += cell[digit * plane];
    sum.specials |= static_cast<uint32_t>(cell[kDigits * plane]);
  }
};

// 64 bits take two words, because a 64-bit atomic in shared memory is a retry loop.
template <typename Bits>
struct IntegerSumCell {
  using Value = Bits;
  using Word = int32_t;
  static constexpr int kWords = sizeof(Bits) == 8 ? 2 : 1;
  bool is_signed;

  __device__ static Merge merge_of(int) { return Merge::Add; }
  __device__ static bool is_unused(int, uint32_t) { return false; }

  __device__ __forceinline__ void deposit(Word* cell, int plane, Bits term, uint32_t&) const {
    const int carry = add_with_carry(cell, static_cast<uint32_t>(term));
    if constexpr (kWords == 2) {
      const uint32_t high = static_cast<uint32_t>(term >> kDigitBits) + carry;
      if (high != 0) add_with_carry(cell + plane, high);
    }
  }

  template <typename Stored>
  __device__ __forceinline__ static Bits sum(const Stored* cell, int plane) {
    auto total = static_cast<uint64_t>(int64_t{cell[0]});
    if constexpr (kWords == 2) total += static_cast<uint64_t>(cell[plane]) << kDigitBits;
    return static_cast<Bits>(total);
  }

  template <typename Stored>
  __device__ __forceinline__ Bits result(const Stored* cell, int plane, Bits self, int64_t count,
                                         SumRule rule, uint32_t) const {
    return integer_slot_result(sum(cell, plane), self, count, rule, is_signed);
  }
};

// The largest key. Sign extension keeps the unsigned order, so totals merge the same way.
template <typename Bits>
struct ExtremeCell {
  using Value = Bits;
  using Word = std::conditional_t<sizeof(Bits) == 8, int64_t, int32_t>;
  static constexpr int kWords = 1;
  Ordering<Bits> ordering;

  __device__ static Merge merge_of(int word) { return word == 0 ? Merge::Max : Merge::Add; }
  __device__ static bool is_unused(int, uint32_t) { return false; }

  __device__ __forceinline__ void deposit(Word* cell, int, Bits term, uint32_t&) const {
    using Unsigned = std::conditional_t<sizeof(Bits) == 8, unsigned long long, unsigned>;
    atomicMax(reinterpret_cast<Unsigned*>(cell), Unsigned{ordering.key(term)});
  }

  // No float has the key 0, and an integer with it cannot beat `self`: so when updates are not
  // counted, it means "keep self".
  template <typename Stored>
  __device__ __forceinline__ Bits result(const Stored* cell, int, Bits self, int64_t count,
                                         SumRule rule, uint32_t) const {
    const auto key = static_cast<Bits>(cell[0]);
    if (count == 0 || (rule.include_self && key == 0)) return self;
    return ordering.value(rule.include_self ? greater(key, ordering.key(self)) : key);
  }
};

template <typename Visitor>
void visit_cell(const ScatterJob& job, Visitor&& visitor) {
  const Combine combine = combine_of(job);
  if (combine == Combine::FloatSum) {
    visit_float(job.dtype, [&]<typename T>(T) { visitor(FloatSumCell<T>{}); });
    return;
  }
  visit_bits(job.dtype, [&]<typename Bits>(Bits) {
    if (combine == Combine::IntegerSum) {
      visitor(IntegerSumCell<Bits>{is_signed_integer(job.dtype)});
    } else {
      visitor(ExtremeCell<Bits>{job.ordering<Bits>()});
    }
  });
}

}  // namespace torchops::cuda
