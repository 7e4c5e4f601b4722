// Redoes the results that were stored as kUnprovedBits. Sum is the exact accumulator: an ExactSum
// or ExactMoments, of the results' type.
//
// A short output is redone by one thread. For longer ones a block takes several at a time: each
// lane of a warp owns one slot of a table in shared memory, so that no two lanes meet in a bank,
// and the warps share the slots through atomics. Fewer outputs get more slots each, so one huge
// row keeps the whole block busy.
#pragma once

#include <utility>

#include "core/numeric/exact_sum.h"
#include "cuda/reduce/job.cuh"

namespace torchops::cuda {

// Up to here a thread redoes an output alone: clearing and reading a table would cost more.
inline constexpr int64_t kRedoAloneMaxTerms = 256;
// From here rows are redone a few at a time, so that a warp's loads are close together.
inline constexpr int64_t kRedoLongRowTerms = 1024;
inline constexpr int kRedoLongRows = 4;

template <template <typename> typename Sum, typename T>
T term_of(const Sum<T>&);

template <typename Sum>
using TermOf = decltype(term_of(std::declval<Sum>()));

template <typename T>
__device__ T exact_result(const ReduceJob& job, ExactSum<T>& sum) {
  return sum.round(job.divisor());
}

// Counts half digits, because only 32-bit atomics are native in shared memory.
template <typename Sum, typename T = TermOf<Sum>>
struct DigitTable {
  static constexpr int kHalfBits = kDigitBits / 2;
  static constexpr int kHalves = 2 * Sum::kLimbs;
  // The moments of float64 would not fit with a slot for each lane.
  static constexpr int kLanesPerSlot = Sum::kLimbs > ExactSum<double>::kLimbs ? 2 : 1;
  static constexpr int kSlots = kWarp / kLanesPerSlot;
  // Each term moves a counter by less than 2^16.
  static constexpr int64_t kTermsPerSlot = 1 << 15;

  int halves[kHalves][kSlots];

  __device__ void clear() {
    for (unsigned i = threadIdx.x; i < kHalves * kSlots; i += kReduceThreads) {
      halves[i / kSlots][i % kSlots] = 0;
    }
  }

  __device__ void add_finite(int slot, T term)
    requires(!std::is_same_v<Sum, ExactSum<T>>)
  {
    Sum::for_each_digit(term, [&](int limb, int64_t digit) { add_digit(slot, limb, digit); });
  }

  __device__ void add_finite(int slot, T term)
    requires(std::is_same_v<Sum, ExactSum<T>>)
  {
    const Digits<T> digits(term);
    add_digit(slot, digits.limb, digits.low);
    if constexpr (sizeof(T) == 8) {
      add_digit(slot, digits.limb + 1, static_cast<uint32_t>(digits.high));
      atomicAdd(&halves[2 * digits.limb + 4][slot], static_cast<int>(digits.high >> kDigitBits));
    } else if constexpr (sizeof(T) == 4) {
      add_digit(slot, digits.limb + 1, digits.high);
    } else {
      atomicAdd(&halves[2 * digits.limb + 2][slot], digits.high);
    }
  }

  // Over `count` slots from `first` on.
  __device__ int64_t limb_total(int limb, int first, int count) const {
    int64_t total = 0;
#pragma unroll 1
    for (int slot = first; slot < first + count; ++slot) {
      total += halves[2 * limb][slot] + (int64_t{halves[2 * limb + 1][slot]} << kHalfBits);
    }
    return total;
  }

 private:
  template <typename Digit>
  __device__ void add_digit(int slot, int limb, Digit digit) {
    atomicAdd(&halves[2 * limb][slot], static_cast<int>(digit & 0xffff));
    atomicAdd(&halves[2 * limb + 1][slot], static_cast<int>(digit >> kHalfBits));
  }
};

// The sums are in shared memory too: every store to a local array would go through to L2.
template <typename Sum>
union RedoMemory {
  static constexpr bool kIsDouble = sizeof(TermOf<Sum>) == 8;
  // Moments are three times the size of a sum.
  static constexpr int kAlone =
      (kIsDouble ? 32 : 128) / (std::is_same_v<Sum, ExactSum<TermOf<Sum>>> ? 1 : 2);
  static constexpr int kTogether = kIsDouble ? 8 : 32;
  // Where few threads have room for a sum, the others soon repay a table.
  static constexpr int64_t kAloneMaxTerms = kAlone < kWarp ? kWarp : kRedoAloneMaxTerms;

  // An odd number of words, to spread neighbours over the banks.
  union Padded {
    Sum sum;
    int64_t words[sizeof(Sum) / sizeof(int64_t) | 1];
  };

  Padded alone[kAlone];
  struct {
    DigitTable<Sum> table;
    Padded sums[kTogether];
  } together;
};

inline __device__ __noinline__ double cast_to_real(TermCast cast, uint64_t bits) {
  return cast.to_real(bits);
}

template <typename Sum>
class ExactRedo {
  using T = TermOf<Sum>;
  using Memory = RedoMemory<Sum>;
  using Table = DigitTable<Sum>;

 public:
  __device__ ExactRedo(const ReduceJob& job, void* shared)
      : job_(job), memory_(*static_cast<Memory*>(shared)) {}

  // By a whole block: completes the outputs [first, end), which it has stored itself.
  __device__ void redo_outputs(int64_t first, int64_t end) {
    if (job_.problem.terms > Memory::kAloneMaxTerms) {
      for (; first < end; first += kWarp) {
        sum_unproved(first, end, 0, job_.problem.terms,
                     [&](int64_t output, Sum& sum) { store(output, sum); });
      }
      return;
    }
    if (threadIdx.x >= Memory::kAlone) return;
    Sum& sum = memory_.alone[threadIdx.x].sum;
    for (int64_t output = first + threadIdx.x; output < end; output += Memory::kAlone) {
      if (!is_unproved(output)) continue;
      sum = {};
      for_each_term(output, 0, job_.problem.terms, 1, [&](T term) { sum.add(term); });
      store(output, sum);
    }
  }

  // By a whole block: sums the terms [first_term, end_term) of each unproved output among the 32
  // from `first` on that lie below `end`. One thread for each then calls take(output, sum).
  template <typename Take>
  __device__ void sum_unproved(int64_t first, int64_t end, int64_t first_term, int64_t end_term,
                               Take take) {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    unsigned waiting = __ballot_sync(kAllLanes, first + lane < end && is_unproved(first + lane));
    const bool long_rows = job_.problem.is_along_rows() && job_.problem.terms >= kRedoLongRowTerms;
    while (waiting != 0) {
      const int members = lesser(__popc(waiting), long_rows ? kRedoLongRows : Memory::kTogether);
      const int slots = Table::kSlots / members;
      const int lanes = slots * Table::kLanesPerSlot;
      const int member = lane / lanes;
      int64_t output = -1;
#pragma unroll 1
      for (int i = 0; i < members; ++i, waiting &= waiting - 1) {
        if (i == member) output = first + __ffs(static_cast<int>(waiting)) - 1;
      }
      const int part = static_cast<int>(threadIdx.x / kWarp) * lanes + lane % lanes;
      const bool owns = output >= 0 && part == 0;
      Sum& sum = memory_.together.sums[output >= 0 ? member : 0].sum;
      Table& table = memory_.together.table;

      const int64_t round_terms = slots * Table::kTermsPerSlot;
      for (int64_t start = first_term; start < end_term; start += round_terms) {
        if (owns && start == first_term) sum.specials = sum.additions = 0;
        if (owns && start != first_term) sum.carry();
        table.clear();
        __syncthreads();
        uint32_t specials = 0;
        if (output >= 0) {
          for_each_term(output, start + part, lesser(start + round_terms, end_term),
                        lanes * (kReduceThreads / kWarp), [&](T term) {
                          if (is_finite(term))
                            return table.add_finite(lane / Table::kLanesPerSlot, term);
                          specials |= special_flag(term);
                        });
        }
        if (specials != 0) atomicOr(&sum.specials, specials);
        __syncthreads();
        flush(members, slots, start == first_term);
        __syncthreads();
      }
      if (owns) take(output, sum);
      __syncwarp();  // The owners are all in the first warp, and the next ones may be others.
    }
  }

  __device__ void store(int64_t output, Sum& sum) const {
    result(output) = to_bits(exact_result(job_, sum));
  }

 private:
  __device__ BitsOf<T>& result(int64_t output) const {
    return static_cast<BitsOf<T>*>(job_.problem.out)[job_.problem.kept.locate(output).out];
  }

  __device__ bool is_unproved(int64_t output) const {
    return result(output) == static_cast<BitsOf<T>>(kUnprovedBits);
  }

  __device__ void flush(int members, int slots, bool is_first) {
    auto& [table, sums] = memory_.together;
    for (int i = static_cast<int>(threadIdx.x); i < members * Sum::kLimbs; i += kReduceThreads) {
      const int member = i % members;
      const int limb = i / members;
      int64_t& total = sums[member].sum.limbs[limb];
      total = (is_first ? 0 : total) + table.limb_total(limb, member * slots, slots);
    }
  }

  // Calls take(term) for kCount terms that lie `jump` elements apart, after loading them all.
  template <int kCount, typename Take>
  __device__ void take_batch(int64_t offset, int64_t jump, Take take) const {
    const TermCast cast = job_.cast;
    uint64_t bits[kCount];
    if (cast.from == cast.to && !cast.alters_terms()) {
      const BitsOf<T>* terms = static_cast<const BitsOf<T>*>(job_.problem.in) + offset;
      // Threads on rows of their own would touch a cache line for each single term.
      if (kCount > 1 && jump == 1 && reinterpret_cast<uintptr_t>(terms) % kPackBytes == 0) {
        const auto packed = *reinterpret_cast<const Adjacent<BitsOf<T>, kCount>*>(terms);
        for (int i = 0; i < kCount; ++i) bits[i] = packed.at[i];
      } else {
        for (int i = 0; i < kCount; ++i) bits[i] = __ldg(terms + i * jump);
      }
    } else {
      const char* in = static_cast<const char*>(job_.problem.in);
      for (int i = 0; i < kCount; ++i) {
        bits[i] = load_bits(in + (offset + i * jump) * cast.bytes, cast.bytes);
      }
      for (uint64_t& term : bits) term = to_bits(round_to<T>(cast_to_real(cast, term)));
    }
    for (const uint64_t term : bits) take(from_bits<T>(term));
  }

  // Calls take(term) for every step-th term of [term, end_term).
  template <typename Take>
  __device__ void for_each_term(int64_t output, int64_t term, int64_t end_term, int step,
                                Take take) const {
    constexpr int kBatch = 8;
    const Axes& reduced = job_.problem.reduced;
    const int64_t base = job_.problem.kept.locate(output).in;
    const int64_t jump = step * reduced[0].stride;
    while (term < end_term) {  // run by run, so that few terms need a division
      const int64_t position = reduced.count == 1 ? term : term % reduced[0].size;
      const int64_t run_end = lesser(end_term, term - position + reduced[0].size);
      int64_t offset = base + reduced.locate(term).in;
#pragma unroll 1
      for (; term + (kBatch - 1) * step < run_end; term += kBatch * step, offset += kBatch * jump) {
        take_batch<kBatch>(offset, jump, take);
      }
#pragma unroll 1
      for (; term < run_end; term += step, offset += jump) take_batch<1>(offset, jump, take);
    }
  }

  const ReduceJob& job_;
  Memory& memory_;
};

// Out of line, so that the rare path does not shape the code of the common one.
template <typename Sum>
__device__ __noinline__ void redo_block_outputs(const ReduceJob& job, void* shared) {
  __builtin_assume(__isShared(shared));
  ExactRedo<Sum>(job, shared).redo_outputs(job.first_output(), job.end_output());
}

}  // namespace torchops::cuda
