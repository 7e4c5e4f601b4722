// Accumulators for tables in shared memory. They use integer atomics only, so any order of
// deposits gives the same value.
//
// A cell is kWords words that start as zeros, each in its own plane of the table, so that a
// lane's bank does not depend on which word it needs. One more word counts the updates if
// job.counts. Tables merge into totals, which are cells of int64 words in global memory.
#pragma once

#include "cuda/scatter_job.cuh"

namespace torchops::cuda {

// Adds to a signed word, and returns 1 if it wrapped.
__device__ __forceinline__ int add_with_carry(int32_t* word, uint32_t digit) {
  const uint32_t old = atomicAdd(reinterpret_cast<uint32_t*>(word), digit);
  return static_cast<int32_t>(old + digit) < static_cast<int32_t>(old);
}

enum class Merge { Add, Or, Max };

// A fixed-point number over T's whole range, then the flags of the special terms.
template <typename T>
struct FloatSumCell {
  using Value = T;
  using Word = int32_t;
  static constexpr int kDigits = geometry::kCellDigits<T>;
  static constexpr int kWords = kDigits + 1;

  __device__ static Merge merge_of(int word) { return word == kDigits ? Merge::Or : Merge::Add; }

  // Words are signed and start in mid-range, so a carry rarely goes past the term's own digits.
  // It cannot leave the last word, which only overflows after 2^41 terms. A special term is added
  // like a large finite one, to save a branch: its flag overrides the sum.
  __device__ __forceinline__ void deposit(Word* cell, int plane, T term) const {
    const Digits<T> digits(term);
    Word* word = cell + digits.limb * plane;
    auto rest = digits.high + add_with_carry(word, digits.low);
    const auto add_rest = [&] {
      word += plane;
      rest = (int64_t{rest} >> kDigitBits) + add_with_carry(word, static_cast<uint32_t>(rest));
    };
    add_rest();
    if constexpr (sizeof(T) == 8) add_rest();
    if (rest == 0 && is_finite(term)) return;
    if (!is_finite(term)) atomicOr(cell + kDigits * plane, special_flag(term));
#pragma unroll 1
    while (rest != 0) add_rest();
  }

  // Words, of tables or of totals, are below 2^53, so each scaled word is exact or infinite.
  template <typename Stored>
  __device__ __forceinline__ T result(const Stored* cell, int plane, T self, int64_t count,
                                      SumRule rule) const {
    BoundedSum<T> sum{};
    double scale = to_double(from_bits<T>(1));
#pragma unroll(sizeof(T) == 8 ? 4 : kDigits)
    for (int digit = 0; digit < kDigits; ++digit, scale *= 0x1p32) {
      const Stored word = cell[digit * plane];
      if (word != 0) sum.add_double(static_cast<double>(word) * scale);
    }
    T proved;
    if (cell[kDigits * plane] == 0 && try_slot_result(sum, self, count, rule, proved))
      return proved;
    return exact_result(cell, plane, self, count, rule);
  }

  template <typename Stored>
  __device__ __noinline__ static T exact_result(const Stored* cell, int plane, T self,
                                                int64_t count, SumRule rule) {
    ExactSum<T> sum{};
    for (int digit = 0; digit < kDigits; ++digit) sum.limbs[digit] = cell[digit * plane];
    sum.specials = static_cast<uint32_t>(cell[kDigits * plane]);
    return slot_result(sum, self, count, rule);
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

  __device__ __forceinline__ void deposit(Word* cell, int plane, Bits term) const {
    const int carry = add_with_carry(cell, static_cast<uint32_t>(term));
    if constexpr (kWords == 2) {
      const uint32_t high = static_cast<uint32_t>(term >> kDigitBits) + carry;
      if (high != 0) add_with_carry(cell + plane, high);
    }
  }

  template <typename Stored>
  __device__ __forceinline__ Bits result(const Stored* cell, int plane, Bits self, int64_t count,
                                         SumRule rule) const {
    auto sum = static_cast<uint64_t>(int64_t{cell[0]});
    if constexpr (kWords == 2) sum += static_cast<uint64_t>(cell[plane]) << kDigitBits;
    return integer_slot_result(static_cast<Bits>(sum), self, count, rule, is_signed);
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

  __device__ __forceinline__ void deposit(Word* cell, int, Bits term) const {
    using Unsigned = std::conditional_t<sizeof(Bits) == 8, unsigned long long, unsigned>;
    atomicMax(reinterpret_cast<Unsigned*>(cell), Unsigned{ordering.key(term)});
  }

  // No float has the key 0, and an integer with it cannot beat `self`: so when updates are not
  // counted, it means "keep self".
  template <typename Stored>
  __device__ __forceinline__ Bits result(const Stored* cell, int, Bits self, int64_t count,
                                         SumRule rule) const {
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

// The output that a cell stands for; a negative key for none.
struct Output {
  int64_t key, column;
};

// A block's table, at the start of its dynamic shared memory.
template <typename Cell>
class Table {
 public:
  using Value = typename Cell::Value;
  using Word = typename Cell::Word;

  __device__ __forceinline__ Table(const ScatterJob& job, const Cell& cell, int plane)
      : job_(job), cell_(cell), plane_(plane) {}

  // The shared memory that follows the table.
  __device__ __forceinline__ void* end() const { return words() + planes() * plane_; }

  __device__ __forceinline__ void clear() const {
    for (auto* line = reinterpret_cast<uint4*>(words()) + threadIdx.x; line < end();
         line += geometry::kTableThreads) {
      *line = uint4{};
    }
  }

  __device__ __forceinline__ void deposit(int cell, Value term) const {
    cell_.deposit(words() + cell, plane_, term);
    if (job_.counts) {
      atomicAdd(reinterpret_cast<uint32_t*>(words() + Cell::kWords * plane_ + cell), 1U);
    }
  }

  // Adds the table to `cells` totals. Total c takes the cells first(c) + r × stride, r < replicas.
  template <typename First>
  __device__ __forceinline__ void merge_into(int64_t* totals, int cells, int replicas, int stride,
                                             First first) const {
    for (int i = threadIdx.x; i < planes() * cells; i += geometry::kTableThreads) {
      const int word = i / cells;
      const Merge merge = Cell::merge_of(word);
      const Word* copies = words() + word * plane_ + first(i - word * cells);
      unsigned long long merged = 0;
      // Lanes start at different replicas, which lie in different banks.
      for (int step = 0, replica = i % replicas; step < replicas; ++step) {
        const auto value = static_cast<unsigned long long>(int64_t{copies[replica * stride]});
        merged = merge == Merge::Add  ? merged + value
                 : merge == Merge::Or ? merged | value
                                      : greater(merged, value);
        if (++replica == replicas) replica = 0;
      }
      if (merged == 0) continue;
      auto* total = reinterpret_cast<unsigned long long*>(totals + i);
      if (merge == Merge::Add) atomicAdd(total, merged);
      if (merge == Merge::Or) atomicOr(total, merged);
      if (merge == Merge::Max) atomicMax(total, merged);
    }
  }

  // Writes the result of each cell c < cells to the Output locate(c).
  template <typename Locate>
  __device__ __forceinline__ void write_results(int cells, Locate locate) const {
    write_results_of(words(), plane_, cells, locate);
  }

  template <typename Stored, typename Locate>
  __device__ __forceinline__ void write_results_of(const Stored* stored, int plane, int cells,
                                                   Locate locate) const {
    // The old value is loaded one cell ahead, to hide its latency.
    Value* target = nullptr;
    Value self{};
    const auto prepare = [&](int c) {
      const Output output = c < cells ? locate(c) : Output{-1, 0};
      target = output.key < 0 ? nullptr : job_.out.at<Value>(output.key, output.column);
      if (target != nullptr) self = job_.old_value<Value>(output.key, output.column);
    };
    prepare(threadIdx.x);
#pragma unroll 1
    for (int c = threadIdx.x; c < cells; c += geometry::kTableThreads) {
      Value* const current_target = target;
      const Value current_self = self;
      prepare(c + geometry::kTableThreads);
      if (current_target == nullptr) continue;
      const int64_t count = job_.counts ? stored[Cell::kWords * plane + c] : 1;
      *current_target = cell_.result(stored + c, plane, current_self, count, job_.rule);
    }
  }

  __device__ __forceinline__ int planes() const { return Cell::kWords + job_.counts; }

 private:
  __device__ __forceinline__ static Word* words() {
    extern __shared__ uint4 table_memory[];
    return reinterpret_cast<Word*>(table_memory);
  }

  const ScatterJob& job_;
  const Cell cell_;
  const int plane_;
};

}  // namespace torchops::cuda
