// A team of threads walks a chunk of a line and rounds each prefix from an interval.
//
// Lines that are too few to fill the device are cut into chunks. A first launch finds each chunk's
// exact total, as integers, and an integer scan of those gives every chunk the exact sum before it.
// So a prefix that is not proved is redone within its chunk, and the time stays linear.
#include "cuda/scan/scan.h"

#include "core/numeric/running_sum.h"
#include "cuda/scan/team.cuh"

namespace torchops::cuda {
namespace {

// An integer sum with the members of BoundedSum and RunningSum.
template <typename Bits>
struct WrappingSum {
  std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t> value;

  __device__ __forceinline__ void add(Bits term) { value += term; }
  __device__ __forceinline__ void merge(WrappingSum other) { value += other.value; }
  __device__ __forceinline__ WrappingSum interval() const { return *this; }
  __device__ __forceinline__ bool try_round(Bits& result) const {
    result = static_cast<Bits>(value);
    return true;
  }
};

template <typename T>
using StepSum = std::conditional_t<kIsFloat<T>, FastSum<T>, WrappingSum<T>>;
template <typename T>
using CarriedSum = std::conditional_t<kIsFloat<T>, FastRunningSum<T>, WrappingSum<T>>;

// A NaN counts as both infinities, so that the special terms add as the limbs do.
template <typename T>
__device__ void write_words(const ExactSum<T>& sum, Line<int64_t> words) {
  constexpr int kLimbs = ExactSum<T>::kLimbs;
  for (int i = 0; i < kLimbs; ++i) words[i] = sum.limbs[i];
  words[kLimbs] = (sum.specials & (kPlusInfinity | kNanTerm)) != 0;
  words[kLimbs + 1] = (sum.specials & (kMinusInfinity | kNanTerm)) != 0;
}

template <typename T>
__device__ void add_words(ExactSum<T>& sum, Line<int64_t> words) {
  constexpr int kLimbs = ExactSum<T>::kLimbs;
  for (int i = 0; i < kLimbs; ++i) sum.limbs[i] += words[i];
  if (words[kLimbs] != 0) sum.specials |= kPlusInfinity;
  if (words[kLimbs + 1] != 0) sum.specials |= kMinusInfinity;
}

// For a whole warp: the exact sum of the parts of this lane and those below.
template <typename T>
__device__ __forceinline__ PrefixSum<T> sum_of_parts(const Team<T>& team) {
  PrefixSum<T> own = sum_of_terms(team.terms, team.part_begin(), team.part_end());
  if constexpr (sizeof(T) < 8) {
    return team.up_to_here(own);
  } else {  // limb by limb, since they are in memory
    ExactSum<T>& sum = own.sum;
    sum.carry();
#pragma unroll 1
    for (int64_t& limb : sum.limbs)
      limb = team.up_to_here(WrappingSum<uint64_t>{uint64_t(limb)}).value;
    for (int distance = 1; distance < team.lanes; distance *= 2) {
      sum.specials |= team.from_below(sum.specials, distance);
    }
    return own;
  }
}

// For a whole warp: a second try at the total, which the last lane gets. A float32 interval is
// seldom a point for terms of a dozen decades, and this takes a third of the time of sum_of_parts.
template <typename T>
__device__ __forceinline__ bool try_cascade(const Team<T>& team, ExactSum<T>& sum) {
  if constexpr (kAvoidsFloat64 && sizeof(T) < 8) {
    FloatCascade<T> cascade{};
    team.walk([&](int, const ScanItems<T>& items) {
#pragma unroll
      for (const T term : items.values) cascade.add(term);
    });
    ExactSum<T> own{};
    if (__all_sync(kAllLanes, cascade.try_add_to(own))) {
      team.up_to_here(PrefixSum<T>{own}).store(sum);
      return true;
    }
  }
  return false;
}

// For a whole warp. Every lane has its team's `total`.
template <typename T>
__device__ __noinline__ void write_exact_total(const ScanJob& job, FastRunningSum<T> total) {
  const Team<T> team(job);
  ExactSum<T> sum{};
  if (!__all_sync(kAllLanes, total.try_add_to(sum)) && !try_cascade(team, sum)) {
    sum_of_parts(team).store(sum);
  }
  if (team.length > 0 && team.lane == team.lanes - 1)
    write_words(sum, team.total_of(job, team.chunk));
}

template <typename T>
__global__ __launch_bounds__(kScanThreads,
                             8) void total_chunks(const __grid_constant__ ScanJob job) {
  const Team<T> team(job);
  CarriedSum<T> total{};
  team.walk([&](int, const ScanItems<T>& items) {
#pragma unroll
    for (const T term : items.values) total.add(term);
  });
  total = team.from_last(team.up_to_here(total));
  if constexpr (kIsFloat<T>) {
    write_exact_total<T>(job, total);
  } else if (team.length > 0 && team.lane == 0) {
    team.total_of(job, team.chunk)[0] = static_cast<int64_t>(total.value);
  }
}

template <typename T>
__device__ __noinline__ CarriedSum<T> sum_before(Line<int64_t> words) {
  if constexpr (kIsFloat<T>) {
    ExactSum<T> sum{};
    add_words(sum, words);
    return FastRunningSum<T>::of(sum);
  } else {
    return {static_cast<T>(words[0])};
  }
}

template <typename T>
__device__ __noinline__ void redo_chunk(const ScanJob& job) {
  const Team<T> team(job);
  __syncwarp();  // Lanes now read each other's prefixes.
  PrefixSum<T> before{};
  if (team.lanes > 1) {
    before = team.from_below(sum_of_parts(team), 1);
    if (team.lane == 0) before = {};
  }
  if (team.chunk > 0) {
    ExactSum<T> earlier{};
    add_words(earlier, team.total_of(job, team.chunk - 1));
    earlier.carry();
    before.merge(PrefixSum<T>{earlier});
  }
  redo_prefixes<T>(before, team.terms, team.prefixes, team.part_begin(), team.part_end());
}

// Returns whether this thread met a prefix that is not proved.
template <typename T>
__device__ __forceinline__ bool walk_chunk(const ScanJob& job, bool stores) {
  const Team<T> team(job);
  CarriedSum<T> carried{};
  if (team.chunk > 0) carried = sum_before<T>(team.total_of(job, team.chunk - 1));
  bool has_unproved = false;
  team.walk([&](int position, ScanItems<T> items) {
    StepSum<T> step{};
#pragma unroll
    for (const T term : items.values) step.add(term);
    StepSum<T> prefix = carried.interval();
    if (team.lanes > 1) {
      step = team.up_to_here(step);
      const StepSum<T> below = team.from_below(step, 1);
      if (team.lane > 0) prefix.merge(below);
      step = team.from_last(step);
    }
    carried.merge(step);
#pragma unroll
    for (T& item : items.values) {
      prefix.add(item);
      if (prefix.try_round(item)) continue;
      item = from_bits<T>(kUnprovedPrefix<T>);
      has_unproved = true;
    }
    if (stores) team.store(position, items);
  });
  return has_unproved;
}

template <typename T, bool kWithTrial>
__global__ __launch_bounds__(kScanThreads,
                             8) void scan_chunks(const __grid_constant__ ScanJob job) {
#pragma unroll 1
  for (int trials = kWithTrial ? 1 : 0; trials >= 0; --trials) {
    const bool has_unproved = walk_chunk<T>(job, /*stores=*/trials == 0);
    if constexpr (kIsFloat<T>) {
      if (__any_sync(kAllLanes, has_unproved)) return redo_chunk<T>(job);
    }
  }
}

}  // namespace

void scan(const ScanProblem& problem, const ScanPlan& plan, void* scratch, const Context& context) {
  const auto job_for = [&](int64_t chunks) {
    return ScanJob{problem,        plan.lane_bits,
                   plan.words,     plan.chunk_length,
                   plan.chunks,    static_cast<int64_t*>(scratch),
                   chunks,         Divisor(problem.inner),
                   Divisor(chunks)};
  };
  visit_scan_type(problem.dtype, [&]<typename T>(T) {
    if (plan.chunks > 1) {
      const ScanJob job = job_for(plan.chunks - 1);
      launch<total_chunks<T>>(context, job.grid(), job);
      const ScanProblem totals = scan_of_totals(problem, plan, scratch);
      scan(totals, plan_scan(totals, context.limits, {}),
           static_cast<char*>(scratch) + plan.totals_bytes, context);
    }
    const ScanJob job = job_for(plan.chunks);
    if (job.needs_trial<T>()) return launch<scan_chunks<T, kIsFloat<T>>>(context, job.grid(), job);
    launch<scan_chunks<T, false>>(context, job.grid(), job);
  });
}

}  // namespace torchops::cuda
