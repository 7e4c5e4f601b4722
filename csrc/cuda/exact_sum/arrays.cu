// Digits are integers, so atomics give the same sums in any order and on any grid.
#include "cuda/common/launch.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/exact_sum/arrays.h"

namespace torchops::cuda {
namespace {

constexpr int kTermThreads = 512;
constexpr int kSumThreads = 256;

using Atomic64 = unsigned long long;

// As many blocks as the device runs at once, unless that leaves a block under `least_items`.
Grid resident_grid(int64_t items, int64_t least_items, int threads, const Context& context) {
  const DeviceLimits& limits = context.limits;
  const int64_t resident = limits.multiprocessors * (limits.threads_per_multiprocessor / threads);
  return {dim3(lesser(ceil_div(items, least_items), resident)), dim3(threads)};
}

// Calls visit(place) for this thread's share of the terms, with no division in the loop.
template <typename Visit>
__device__ void visit_terms(const DepositTerms& terms, const Visit& visit) {
  const TermPlace step = terms.place_of(int64_t{gridDim.x} * blockDim.x);
  TermPlace place = terms.place_of(int64_t{blockIdx.x} * blockDim.x + threadIdx.x);
  while (place.o < terms.index.outer) {
    visit(place);
    place = {place.o + step.o, place.i + step.i, place.k + step.k};
    if (place.k >= terms.index.inner) {
      place.k -= terms.index.inner;
      ++place.i;
    }
    if (place.i >= terms.index.length) {
      place.i -= terms.index.length;
      ++place.o;
    }
  }
}

__device__ void merge_maximum(uint64_t& target, uint64_t value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = greater<uint64_t>(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (threadIdx.x % kWarp == 0 && value != 0)
    atomicMax(reinterpret_cast<Atomic64*>(&target), value);
}

template <typename T>
__global__ void __launch_bounds__(kTermThreads)
    survey_terms(DepositTerms terms, TermSurvey* result) {
  TermSurvey seen{};
  visit_terms(terms, [&](TermPlace place) { seen.see<T>(terms, place); });
  merge_maximum(result->not_least, seen.not_least);
  merge_maximum(result->greatest, seen.greatest);
  merge_maximum(result->has_specials, seen.has_specials);
  merge_maximum(result->not_first_bad, seen.not_first_bad);
}

__device__ void add_to_digit(int64_t& digit, int64_t amount) {
  if (amount != 0) atomicAdd(reinterpret_cast<Atomic64*>(&digit), static_cast<Atomic64>(amount));
}

// Calls visit(place, term, slot) for this thread's terms that have room, and reports any other.
template <typename T, typename Visit>
__device__ void visit_terms_with_room(const DepositProblem& problem, FaultRecord* record,
                                      const Visit& visit) {
  const DepositTerms& terms = problem.terms;
  int64_t refused = -1;
  visit_terms(terms, [&](TermPlace place) {
    const T term = terms.at<T>(place);
    const int64_t slot = terms.slot(place);
    if (problem.has_room(term, slot)) return visit(place, term, slot);
    refused = terms.number_of(place);
  });
  if (refused >= 0) report_fault(record, problem.fault_of<T>(terms.place_of(refused)));
}

template <typename T>
__global__ void __launch_bounds__(kTermThreads)
    deposit_directly(DepositProblem problem, FaultRecord* record) {
  const DepositTerms& terms = problem.terms;
  visit_terms_with_room<T>(problem, record, [&](TermPlace place, T term, int64_t slot) {
    const int64_t sum = (place.o * terms.index.slots + slot) * terms.index.inner + place.k;
    problem.split(term, sum, [&](int plane, int64_t amount) {
      add_to_digit(problem.sums.at(plane, sum), amount);
    });
  });
}

// The table is (plane, row of sums, copy, inner). Where rows are narrow, a warp holds several
// terms of one sum, and copies keep them from waiting for each other. Shared memory has no native
// 64-bit addition, so each cell is two words.
template <typename T>
__global__ void __launch_bounds__(kTermThreads)
    deposit_through_table(DepositProblem problem, int copies, FaultRecord* record) {
  extern __shared__ uint32_t table_words[];
  const DepositTerms& terms = problem.terms;
  const auto inner = static_cast<int>(terms.index.inner);
  const auto cells = static_cast<int>(problem.cells());
  const int plane_cells = static_cast<int>(problem.sums.sums) * copies;
  uint32_t* const lows = table_words;
  uint32_t* const highs = table_words + cells * copies;
  for (int i = threadIdx.x; i < 2 * cells * copies; i += kTermThreads) table_words[i] = 0;
  __syncthreads();

  const int copy = threadIdx.x / inner % copies;
  visit_terms_with_room<T>(problem, record, [&](TermPlace place, T term, int64_t slot) {
    const auto row = static_cast<int>(place.o * terms.index.slots + slot);
    const auto column = static_cast<int>(place.k);
    problem.split(term, row * inner + column, [&](int plane, int64_t amount) {
      const int cell = plane * plane_cells + (row * copies + copy) * inner + column;
      const auto low = static_cast<uint32_t>(amount);
      const bool carries = atomicAdd(&lows[cell], low) > ~low;
      const uint32_t high = static_cast<uint32_t>(amount >> 32) + carries;
      if (high != 0) atomicAdd(&highs[cell], high);
    });
  });
  __syncthreads();

  for (int i = threadIdx.x; i < cells; i += kTermThreads) {
    uint64_t total = 0;
    for (int c = 0; c < copies; ++c) {
      const int cell = (i / inner * copies + c) * inner + i % inner;
      total += uint64_t{highs[cell]} << 32 | lows[cell];
    }
    add_to_digit(problem.sums.digits[i], static_cast<int64_t>(total));
  }
}

template <typename Work>
__global__ void __launch_bounds__(kSumThreads) work_on_sums(int64_t sums, Work work) {
  for (int64_t sum = int64_t{blockIdx.x} * kSumThreads + threadIdx.x; sum < sums;
       sum += int64_t{gridDim.x} * kSumThreads) {
    work(sum);
  }
}

template <typename Work>
void run_on_sums(int64_t sums, const Work& work, const Context& context) {
  launch<work_on_sums<Work>>(context, resident_grid(sums, kSumThreads, kSumThreads, context), sums,
                             work);
}

}  // namespace

void survey(const DepositTerms& terms, TermSurvey* result, const Context& context) {
  const Grid grid = resident_grid(terms.index.updates(), 4 * kTermThreads, kTermThreads, context);
  visit_float(terms.dtype,
              [&]<typename T>(T) { launch<survey_terms<T>>(context, grid, terms, result); });
}

void deposit(const DepositProblem& problem, const DepositPlan& plan, const Context& context) {
  const ScatterIndex& index = problem.terms.index;
  visit_float(problem.terms.dtype, [&]<typename T>(T) {
    if (!plan.uses_tables) {
      const Grid grid = resident_grid(index.updates(), kTermThreads, kTermThreads, context);
      launch<deposit_directly<T>>(context, grid, problem, context.fault);
      return;
    }
    const int64_t copy_bytes = problem.cells() * 8;
    const int64_t copies =
        lesser(ceil_div(kWarp, index.inner), max_deposit_table_bytes(context.limits) / copy_bytes);
    const int64_t least_terms = problem.cells() * copies * thresholds::kDepositMinTermsPerCell;
    Grid grid = resident_grid(index.updates(), greater<int64_t>(least_terms, 4 * kTermThreads),
                              kTermThreads, context);
    grid.shared_bytes = copies * copy_bytes;
    launch<deposit_through_table<T>>(context, grid, problem, static_cast<int>(copies),
                                     context.fault);
  });
}

void for_each_sum(const Repack& job, const Context& context) {
  run_on_sums(job.to.sums, job, context);
}

void for_each_sum(const Spread& job, const Context& context) {
  visit_float(job.dtype,
              [&]<typename T>(T) { run_on_sums(job.to.sums, Typed<Spread, T>{job}, context); });
}

void for_each_sum(const Round& job, const Context& context) {
  visit_float(job.dtype,
              [&]<typename T>(T) { run_on_sums(job.from.sums, Typed<Round, T>{job}, context); });
}

}  // namespace torchops::cuda
