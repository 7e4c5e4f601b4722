// Redoes, with ExactSum, the float sums that were stored as kUnprovedBits.
//
// A block takes up to 32 outputs at a time. Each lane of a warp owns one slot of a table in shared
// memory, so that no two lanes meet in a bank, and the warps share the slots through atomics.
// Fewer outputs get more slots each: one huge row keeps the whole block busy.
#pragma once

#include "core/exact_sum.h"
#include "cuda/reduce_job.cuh"

namespace torchops::cuda {

// Up to here a thread redoes an output alone: clearing and reading a table would cost more.
inline constexpr int64_t kRedoAloneMaxTerms = 32;
// From here rows are redone a few at a time, so that a warp's loads are close together.
inline constexpr int64_t kRedoLongRowTerms = 1024;
inline constexpr int kRedoLongRows = 4;

// Counts half digits, because only 32-bit atomics are native in shared memory.
template <typename T>
struct DigitTable {
  static constexpr int kHalfBits = kDigitBits / 2;
  static constexpr int kHalves = 2 * ExactSum<T>::kLimbs;
  // Each term moves a counter by less than 2^16.
  static constexpr int64_t kTermsPerSlot = 1 << 15;

  int halves[kHalves][kWarp];
  uint32_t specials[kWarp];

  __device__ void clear() {
    for (unsigned i = threadIdx.x; i < kHalves * kWarp; i += kReduceThreads) {
      halves[i / kWarp][i % kWarp] = 0;
    }
    if (threadIdx.x < kWarp) specials[threadIdx.x] = 0;
  }

  __device__ void add(int slot, T term) {
    if (!is_finite(term)) {
      atomicOr(&specials[slot], special_flag(term));
      return;
    }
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

  // By a whole warp: adds each run of `slots` slots to the sums of its lanes.
  __device__ void flush(int slots, ExactSum<T>& sum) const {
    const unsigned slot = threadIdx.x;
#pragma unroll 2
    for (int limb = 0; limb < ExactSum<T>::kLimbs; ++limb) {
      int64_t total = halves[2 * limb][slot] + (int64_t{halves[2 * limb + 1][slot]} << kHalfBits);
#pragma unroll 1
      for (int step = 1; step < slots; step *= 2) total += __shfl_xor_sync(kAllLanes, total, step);
      sum.limbs[limb] += total;
    }
    uint32_t flags = specials[slot];
#pragma unroll 1
    for (int step = 1; step < slots; step *= 2) flags |= __shfl_xor_sync(kAllLanes, flags, step);
    sum.specials |= flags;
  }

 private:
  template <typename Digit>
  __device__ void add_digit(int slot, int limb, Digit digit) {
    atomicAdd(&halves[2 * limb][slot], static_cast<int>(digit & 0xffff));
    atomicAdd(&halves[2 * limb + 1][slot], static_cast<int>(digit >> kHalfBits));
  }
};

inline __device__ __noinline__ double cast_to_real(TermCast cast, uint64_t bits) {
  return cast.to_real(bits);
}

// T is the output's type.
template <typename T>
class ExactRedo {
 public:
  __device__ ExactRedo(const ReduceJob& job, void* shared)
      : job_(job), table_(*static_cast<DigitTable<T>*>(shared)) {}

  // By a whole block: completes the outputs [first, end), which it has stored itself.
  __device__ void redo_outputs(int64_t first, int64_t end) {
    if (job_.problem.terms <= kRedoAloneMaxTerms) {
      for (int64_t output = first + threadIdx.x; output < end; output += kReduceThreads) {
        if (is_unproved(output)) redo_alone(output);
      }
      return;
    }
    for (; first < end; first += kWarp) {
      sum_unproved(first, end, 0, job_.problem.terms,
                   [&](int64_t output, ExactSum<T>& sum) { store(output, sum); });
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
      const int members = lesser(__popc(waiting), long_rows ? kRedoLongRows : kWarp);
      const int slots = kWarp >> bit_width(members - 1);
      int64_t output = -1;
#pragma unroll 1
      for (int member = 0; member < members; ++member, waiting &= waiting - 1) {
        if (lane >= member * slots && lane < (member + 1) * slots) {
          output = first + __ffs(static_cast<int>(waiting)) - 1;
        }
      }
      ExactSum<T> sum;
      if (threadIdx.x < kWarp) sum = {};
      const int64_t round_terms = slots * DigitTable<T>::kTermsPerSlot;
      for (int64_t start = first_term; start < end_term; start += round_terms) {
        table_.clear();
        __syncthreads();
        if (output >= 0) deposit(output, slots, start, lesser(start + round_terms, end_term));
        __syncthreads();
        if (threadIdx.x < kWarp) {
          if (start != first_term) sum.carry();
          table_.flush(slots, sum);
        }
        __syncthreads();
      }
      if (threadIdx.x < kWarp && output >= 0 && (lane & (slots - 1)) == 0) take(output, sum);
    }
  }

  __device__ void store(int64_t output, ExactSum<T>& sum) const {
    result(output) = to_bits(sum.round(job_.divisor()));
  }

 private:
  static constexpr int kBatch = 4;

  __device__ BitsOf<T>& result(int64_t output) const {
    return static_cast<BitsOf<T>*>(job_.problem.out)[job_.problem.kept.locate(output).out];
  }

  __device__ bool is_unproved(int64_t output) const {
    return result(output) == static_cast<BitsOf<T>>(kUnprovedBits);
  }

  __device__ uint64_t load(int64_t offset) const {
    const int bytes = job_.cast.bytes;
    return load_bits(static_cast<const char*>(job_.problem.in) + offset * bytes, bytes);
  }

  __device__ T term_of(uint64_t bits) const {
    if (job_.cast.from == job_.cast.to && !job_.cast.skip_nan) return from_bits<T>(bits);
    return round_to<T>(cast_to_real(job_.cast, bits));
  }

  __device__ void redo_alone(int64_t output) const {
    const int64_t base = job_.problem.kept.locate(output).in;
    ExactSum<T> sum{};
#pragma unroll 1
    for (int64_t term = 0; term < job_.problem.terms; ++term) {
      sum.add(term_of(load(base + job_.problem.reduced.locate(term).in)));
    }
    store(output, sum);
  }

  __device__ void deposit(int64_t output, int slots, int64_t first_term, int64_t end_term) {
    const Axes& reduced = job_.problem.reduced;
    const int64_t base = job_.problem.kept.locate(output).in;
    const int slot = static_cast<int>(threadIdx.x % kWarp);
    const int step = slots * (kReduceThreads / kWarp);
    int64_t term =
        first_term + static_cast<int>(threadIdx.x / kWarp) * slots + (slot & (slots - 1));
    // A batch lies within one run, so it needs one division.
    while (term < end_term) {
      const int64_t position = reduced.count == 1 ? term : term % reduced[0].size;
      const int64_t run_end = lesser(end_term, term - position + reduced[0].size);
      int64_t offset = base + reduced.locate(term).in;
      const int64_t jump = step * reduced[0].stride;
      for (; term + (kBatch - 1) * step < run_end; term += kBatch * step) {
        uint64_t bits[kBatch];
        for (uint64_t& element : bits) {
          element = load(offset);
          offset += jump;
        }
        for (const uint64_t element : bits) table_.add(slot, term_of(element));
      }
#pragma unroll 1
      for (; term < run_end; term += step, offset += jump) table_.add(slot, term_of(load(offset)));
    }
  }

  const ReduceJob& job_;
  DigitTable<T>& table_;
};

// Out of line, so that the rare path does not shape the code of the common one.
template <typename T>
__device__ __noinline__ void redo_block_outputs(const ReduceJob& job, void* shared) {
  const int64_t first = job.first_output();
  ExactRedo<T>(job, shared)
      .redo_outputs(first, lesser(first + job.grid.outputs_per_block, job.problem.outputs));
}

}  // namespace torchops::cuda
