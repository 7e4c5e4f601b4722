// Redoes the sums of grouped updates that the lanes could not prove.
#include "cpu/segment/redo.h"

#include <algorithm>
#include <utility>

#include "cpu/common/banded_sums.h"
#include "cpu/common/exact_batch.h"
#include "cpu/reduce/cast.h"
#include "cpu/scatter/finish.h"

namespace torchops::cpu {
namespace {

// The ExactSums that one pass over a group fills; they stay in the first-level cache.
constexpr int64_t kExactColumns = 32;
// A column costs BandedSums about this many times less than it costs an ExactSum.
constexpr int64_t kBandedSpeedup = 4;

template <typename T, typename Terms>
class GroupRedo {
  using Term = typename Terms::Term;

 public:
  GroupRedo(const ScatterProblem& problem, const Terms& terms, int64_t key, Range places,
            int workers)
      : problem_(problem),
        terms_(terms),
        rule_{problem.include_self, problem.reduce == ScatterReduce::Mean},
        key_(key),
        places_(places),
        workers_(workers) {}

  // Redoes the elements that lie close together with BandedSums, which works on whole runs of
  // columns. Returns the others, moved to the front.
  std::span<int64_t> try_in_bands(std::span<int64_t> elements) const {
    auto left = elements.begin();
    for (auto first = elements.begin(); first != elements.end();) {
      const auto end = std::lower_bound(first, elements.end(), *first + BandedSums::kCapacity);
      const TargetRun<T> run(problem_, key_, column_of(*first), end[-1] - *first + 1);
      const bool is_dense = (end - first) * kBandedSpeedup >= greater<int64_t>(run.size, 16);
      BitsOf<T> results[BandedSums::kCapacity];
      if (is_dense) sum_in_bands(run, results);
      for (; first != end; ++first) {
        const int64_t i = *first - run.first;
        // Only a NaN in `self` brings terms that are not finite here.
        if (!is_dense || results[i] == kUnproved<T> ||
            (rule_.include_self && may_be_kept(run.self[i * run.self_stride]))) {
          *left++ = *first;
        } else {
          run.out[i * run.out_stride] = from_bits<T>(results[i]);
        }
      }
    }
    return {elements.begin(), left};
  }

  void in_fixed_point(std::span<const int64_t> elements) const {
    const int64_t count = std::ssize(elements);
    ExactSum<Term> sums[kExactColumns];
    if (workers_ == 1) {
      add_exactly(places_, elements, sums);
    } else {
      const Buffer<ExactSum<Term>> pieces(workers_ * kExactColumns);
      run_workers(workers_, [&](int worker) {
        add_exactly(share_of(places_, workers_, worker), elements,
                    worker == 0 ? sums : &pieces[worker * kExactColumns]);
      });
      for (int worker = 1; worker < workers_; ++worker) {
        for (int64_t i = 0; i < count; ++i) sums[i].merge(pieces[worker * kExactColumns + i]);
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      finish_exactly<Term, T>(problem_, rule_, key_, column_of(elements[i]), places_.size(),
                              sums[i]);
    }
  }

 private:
  int64_t column_of(int64_t element) const { return element - key_ * problem_.width; }

  // In place, the proved columns of `self` hold results by now; their sums here go unused.
  void sum_in_bands(const TargetRun<T>& run, BitsOf<T>* results) const {
    const int64_t column = column_of(run.first);
    const TermCast cast{problem_.dtype, DType::Float32, sizeof(T), false, false};
    BandedSums total;
    total.set_to_sum_of(workers_, [&](BandedSums& sums, int worker) {
      const auto add_row = [&](const T* row, int64_t stride) {
        if constexpr (std::is_same_v<T, float>) {
          if (stride == 1) return sums.add_row(row);
        }
        alignas(64) float widened[BandedSums::kCapacity];
        cast_terms(cast, row, stride, run.size, widened);
        sums.add_row(widened);
      };
      sums.clear(run.size);
      if (worker == 0 && rule_.include_self) add_row(run.self, run.self_stride);
      const Range places = share_of(places_, workers_, worker);
      alignas(64) T staged[BandedSums::kCapacity];
      for (int64_t place = places.begin; place < places.end; ++place) {
        if constexpr (kIsStored<Terms>) {
          terms_.prefetch(place, column, run.size);
          add_row(terms_.run(terms_.update(place), column, run.size, staged), 1);
        } else {
          terms_.stage({place, place + 1}, {column, column + run.size}, staged);
          add_row(staged, 1);
        }
      }
    });
    total.round<T>(rule_.mean ? places_.size() + rule_.include_self : 1, results);
  }

  // Sets sums[i] to the terms of elements[i].
  void add_exactly(Range places, std::span<const int64_t> elements, ExactSum<Term>* sums) const {
    const Terms terms = terms_;
    const auto count = static_cast<int32_t>(elements.size());
    std::fill_n(sums, count, ExactSum<Term>{});
    ExactAdder<Term> adder({sums, elements.size()});
    const int64_t column = column_of(elements[0]);
    const int64_t reach = lesser(elements.back() - elements[0] + 1, 2 * int64_t{count});
    int32_t which[kExactBatch];
    Term batch[kExactBatch];
    int64_t filled = 0;
    for (int64_t place = places.begin; place < places.end; ++place) {
      terms.prefetch(place, column, reach);
      const auto term_of = terms.terms_at(place);
      for (int32_t i = 0; i < count; ++i, ++filled) {
        which[filled] = i;
        batch[filled] = term_of(column + elements[i] - elements[0]);
      }
      if (filled + count > kExactBatch) adder.add(which, batch, std::exchange(filled, 0));
    }
    adder.add(which, batch, filled);
  }

  const ScatterProblem& problem_;
  Terms terms_;
  SumRule rule_;
  int64_t key_;
  Range places_;
  int workers_;
};

}  // namespace

template <typename T, typename Terms>
void redo_group(const ScatterProblem& problem, const Terms& terms, int64_t key, Range places,
                std::span<int64_t> elements, int workers, bool only_fixed_point) {
  const GroupRedo<T, Terms> redo(problem, terms, key, places, workers);
  if constexpr (sizeof(T) < sizeof(double) && std::is_same_v<T, typename Terms::Term>) {
    if (!only_fixed_point) elements = redo.try_in_bands(elements);
  }
  for (size_t first = 0; first < elements.size(); first += kExactColumns) {
    const size_t count = lesser<size_t>(kExactColumns, elements.size() - first);
    redo.in_fixed_point(elements.subspan(first, count));
  }
}

#define TORCHOPS_REDO_GROUP(T, Terms)                                              \
  template void redo_group<T>(const ScatterProblem&, const Terms&, int64_t, Range, \
                              std::span<int64_t>, int, bool)
TORCHOPS_REDO_GROUP(Half, StoredTerms<Half>);
TORCHOPS_REDO_GROUP(BFloat16, StoredTerms<BFloat16>);
TORCHOPS_REDO_GROUP(float, StoredTerms<float>);
TORCHOPS_REDO_GROUP(double, StoredTerms<double>);
TORCHOPS_REDO_GROUP(Half, StagedTerms<Half>);
TORCHOPS_REDO_GROUP(BFloat16, StagedTerms<BFloat16>);
TORCHOPS_REDO_GROUP(float, StagedTerms<float>);
TORCHOPS_REDO_GROUP(double, StagedTerms<double>);
TORCHOPS_REDO_GROUP(Half, StagedTerms<float>);
TORCHOPS_REDO_GROUP(BFloat16, StagedTerms<float>);
#undef TORCHOPS_REDO_GROUP

}  // namespace torchops::cpu
