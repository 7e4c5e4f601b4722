#include "cpu/exact_sum/arrays.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cpu/common/runtime.h"

namespace torchops::cpu {
namespace {

// Calls visit(place) for the terms numbered [begin, end).
template <typename Visit>
TORCHOPS_INLINE void visit_terms(const DepositTerms& terms, int64_t begin, int64_t end,
                                 const Visit& visit) {
  TermPlace place = terms.place_of(begin);
  for (int64_t number = begin; number < end; ++number) {
    visit(place);
    if (++place.k < terms.index.inner) continue;
    place.k = 0;
    if (++place.i < terms.index.length) continue;
    place.i = 0;
    ++place.o;
  }
}

// Adds the terms [begin, end) whose sum is in [first_sum, end_sum), and sets `refused` to the
// number of any without room. The problem is a copy, so that the compiler need not reload it after
// every store.
template <typename T>
void deposit_part(const DepositProblem problem, int64_t begin, int64_t end, int64_t first_sum,
                  int64_t end_sum, std::atomic<int64_t>& refused) {
  const DepositTerms& terms = problem.terms;
  visit_terms(terms, begin, end, [&](TermPlace place) {
    const int64_t slot = terms.slot(place);
    if (slot >= 0 && slot < terms.index.slots) {
      const int64_t sum = (place.o * terms.index.slots + slot) * terms.index.inner + place.k;
      if (sum < first_sum || sum >= end_sum) return;
      const T term = terms.at<T>(place);
      if (problem.has_room(term, slot)) {
        return problem.split(
            term, sum, [&](int plane, int64_t amount) { problem.sums.at(plane, sum) += amount; });
      }
    }
    refused.store(terms.number_of(place), std::memory_order_relaxed);
  });
}

template <typename T>
void deposit_through_tables(const DepositProblem& problem, std::atomic<int64_t>& refused) {
  const int64_t cells = problem.cells();
  const int64_t flags =
      problem.specials.bytes == nullptr ? 0 : SpecialPlanes::kPlanes * problem.sums.sums;
  const int64_t grain =
      greater(thresholds::kDepositCpuGrain, cells * thresholds::kDepositMinTermsPerCell);
  std::mutex merging;
  parallel_for(problem.terms.index.updates(), grain, [&](int64_t begin, int64_t end) {
    const Buffer<int64_t> digits(cells);
    const Buffer<uint8_t> specials(flags);
    std::fill_n(digits.data(), cells, 0);
    std::fill_n(specials.data(), flags, 0);
    DepositProblem own = problem;
    own.sums.digits = digits.data();
    own.specials.bytes = flags == 0 ? nullptr : specials.data();
    deposit_part<T>(own, begin, end, 0, problem.sums.sums, refused);
    const std::scoped_lock lock(merging);
    for (int64_t i = 0; i < cells; ++i) problem.sums.digits[i] += digits[i];
    for (int64_t i = 0; i < flags; ++i) problem.specials.bytes[i] |= specials[i];
  });
}

// Each thread owns a range of the sums, and looks at every term that could join one of them.
template <typename T>
void deposit_directly(const DepositProblem& problem, std::atomic<int64_t>& refused) {
  const ScatterIndex& index = problem.terms.index;
  const int64_t sums_per_outer = index.slots * index.inner;
  const int64_t terms_per_outer = index.length * index.inner;
  const int64_t grain = index.updates() < thresholds::kDepositCpuGrain ? index.keys() : 1;
  parallel_for(index.keys(), grain, [&](int64_t first_sum, int64_t end_sum) {
    deposit_part<T>(problem, first_sum / sums_per_outer * terms_per_outer,
                    ceil_div(end_sum, sums_per_outer) * terms_per_outer, first_sum, end_sum,
                    refused);
  });
}

template <typename Work>
void run_on_sums(int64_t sums, const Work& work) {
  parallel_for(sums, thresholds::kDepositCpuGrain, [&](int64_t begin, int64_t end) {
    const Work local = work;
    for (int64_t sum = begin; sum < end; ++sum) local(sum);
  });
}

}  // namespace

TermSurvey survey(const DepositTerms& terms) {
  TermSurvey all{};
  std::mutex merging;
  visit_float(terms.dtype, [&]<typename T>(T) {
    parallel_for(
        terms.index.updates(), thresholds::kDepositCpuGrain, [&](int64_t begin, int64_t end) {
          TermSurvey part{};
          visit_terms(terms, begin, end, [&](TermPlace place) { part.see<T>(terms, place); });
          const std::scoped_lock lock(merging);
          all.merge(part);
        });
  });
  return all;
}

std::optional<IndexFault> deposit(const DepositProblem& problem, const DepositPlan& plan) {
  return visit_float(problem.terms.dtype, [&]<typename T>(T) -> std::optional<IndexFault> {
    std::atomic<int64_t> refused{-1};
    plan.uses_tables ? deposit_through_tables<T>(problem, refused)
                     : deposit_directly<T>(problem, refused);
    if (refused < 0) return std::nullopt;
    return problem.fault_of<T>(problem.terms.place_of(refused));
  });
}

void for_each_sum(const Repack& job) { run_on_sums(job.to.sums, job); }

void for_each_sum(const Spread& job) {
  visit_float(job.dtype, [&]<typename T>(T) { run_on_sums(job.to.sums, Typed<Spread, T>{job}); });
}

void for_each_sum(const Round& job) {
  visit_float(job.dtype, [&]<typename T>(T) { run_on_sums(job.from.sums, Typed<Round, T>{job}); });
}

}  // namespace torchops::cpu
