// Redoes in ExactSum the sums of grouped updates that the lanes could not prove.
#include <algorithm>

#include "cpu/scatter_gather.h"

namespace torchops::cpu {
namespace {

// The accumulators that one pass over a group fills; they stay in the first-level cache.
constexpr int64_t kExactBatch = 32;

// Sets sums[i] to the terms of columns[i].
template <typename T>
TORCHOPS_VECTORIZED void add_exactly(const Terms<T>& shared_terms, Range places,
                                     const int64_t* columns, int64_t count, ExactSum<T>* sums) {
  const Terms<T> terms = shared_terms;
  for (int64_t i = 0; i < count; ++i) sums[i] = {};
  for (int64_t place = places.begin; place < places.end; ++place) {
    terms.prefetch(place, columns[0], count);
    const int64_t update = terms.update(place);
    const T* row = terms.row(update, 0);
    for (int64_t i = 0; i < count; ++i) {
      sums[i].add(terms.weighted(row[columns[i] * terms.src.column_stride], update));
    }
  }
}

template <typename T>
void redo_batch(const ScatterProblem& problem, const Terms<T>& terms, int64_t key, Range places,
                std::span<const int64_t> elements, int workers) {
  const int64_t count = std::ssize(elements);
  int64_t columns[kExactBatch];
  for (int64_t i = 0; i < count; ++i) columns[i] = elements[i] - key * problem.width;
  ExactSum<T> sums[kExactBatch];
  if (workers == 1) {
    add_exactly(terms, places, columns, count, sums);
  } else {
    const Buffer<ExactSum<T>> pieces(workers * kExactBatch);
    run_workers(workers, [&](int worker) {
      add_exactly(terms, share_of(places, workers, worker), columns, count,
                  worker == 0 ? sums : &pieces[worker * kExactBatch]);
    });
    for (int worker = 1; worker < workers; ++worker) {
      for (int64_t i = 0; i < count; ++i) sums[i].merge(pieces[worker * kExactBatch + i]);
    }
  }
  const SumRule rule{problem.include_self, problem.reduce == ScatterReduce::Mean};
  for (int64_t i = 0; i < count; ++i) {
    finish_exactly(problem, rule, key, columns[i], places.size(), sums[i]);
  }
}

}  // namespace

void redo_group(const ScatterProblem& problem, const GroupList& list, int64_t key, Range places,
                std::span<const int64_t> elements, int workers) {
  visit_float(problem.dtype, [&]<typename T>(T) {
    const Terms<T> terms = terms_of<T>(problem, list);
    for (size_t first = 0; first < elements.size(); first += kExactBatch) {
      const size_t count = lesser<size_t>(kExactBatch, elements.size() - first);
      redo_batch(problem, terms, key, places, elements.subspan(first, count), workers);
    }
  });
}

void redo_in_groups(const ScatterProblem& problem, std::span<const int64_t> elements, int workers) {
  const CountedGroups groups(problem.index, workers);
  for_group_ranges(groups.list(), workers, [&](Range keys) {
    auto next = std::ranges::lower_bound(elements, keys.begin * problem.width);
    while (next != elements.end() && *next < keys.end * problem.width) {
      const int64_t key = *next / problem.width;
      const auto end = std::find_if(next, elements.end(), [&](int64_t element) {
        return element >= (key + 1) * problem.width;
      });
      redo_group(problem, groups.list(), key, groups.list().places(key), {next, end}, 1);
      next = end;
    }
  });
}

}  // namespace torchops::cpu
