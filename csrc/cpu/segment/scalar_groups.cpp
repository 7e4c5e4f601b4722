// A group of a few scalars does not repay lanes, or a loop that decodes its terms' layout. So the
// terms of many groups are gathered into a buffer first, and each group is summed from there.
#include "cpu/segment/scalar_groups.h"

#include "core/numeric/slot_result.h"

namespace torchops::cpu {
namespace {

// Fits the first-level cache.
constexpr int64_t kStagedTerms = 1024;

template <typename T>
TORCHOPS_VECTORIZED void stage_terms(const StoredTerms<T>& shared_terms, Range places,
                                     double* __restrict staged) {
  const StoredTerms<T> terms = shared_terms;
  for (int64_t place = places.begin; place < places.end; ++place) {
    const int64_t update = terms.update(place);
    staged[place - places.begin] = to_double(terms.weighted(*terms.row(update, 0), update));
  }
}

template <typename T>
TORCHOPS_VECTORIZED void sum_groups(const ScatterProblem& problem, const GroupList& list,
                                    Range groups, std::vector<int64_t>& left) {
  const SumRule rule{problem.include_self, problem.reduce == ScatterReduce::Mean};
  const StoredTerms<T> terms = terms_of<T>(problem, list);
  const int64_t last = list.groups.offsets[groups.end];
  alignas(64) double staged[kStagedTerms];
  Range window{0, 0};
  for (int64_t group = groups.begin; group < groups.end; ++group) {
    const Range places = list.places(group);
    if (places.size() > kStagedTerms / 4) {
      left.push_back(group);
      continue;
    }
    if (places.end > window.end) {
      window = {places.begin, lesser(places.begin + kStagedTerms, last)};
      stage_terms(terms, window, staged);
    }
    SumLane<T> sum{};
    for (int64_t place = places.begin; place < places.end; ++place) {
      sum.add_real(staged[place - window.begin]);
    }
    const int64_t key = list.key(group);
    const T self = problem.self.data != nullptr ? *problem.self.at<T>(key, 0) : T{};
    if (T result; try_slot_result(sum.bounded(), self, places.size(), rule, result)) {
      *problem.out.at<T>(key, 0) = result;
    } else {
      left.push_back(group);
    }
  }
}

}  // namespace

std::vector<int64_t> sum_scalar_groups(const ScatterProblem& problem, const GroupList& list,
                                       Range groups) {
  std::vector<int64_t> left;
  visit_float(problem.dtype, [&]<typename T>(T) { sum_groups<T>(problem, list, groups, left); });
  return left;
}

}  // namespace torchops::cpu
