// The segment kernel for the terms of a TermSource. Include it only to instantiate TermKernel.
#pragma once

#include "core/problem/term_source.h"
#include "cuda/segment/float_sums.cuh"

namespace torchops::cuda {

template <typename Source>
struct ComputedJob : ScatterJob {
  Source source;
};

template <typename Source, typename Result>
struct JobTraits<ComputedJob<Source>, Result> {
  using Term = typename Source::Term;
  // Each further matrix keeps more loads in flight, and they need registers.
  static constexpr int kFewerBlocks = kMatrixCount<Source> > 1 ? 1 : 0;
};

template <typename Source, typename Columns>
inline constexpr int kUpdatesInFlight = kMatrixCount<Source> > 1 && Columns::kVector > 1 ? 2 : 4;

// Locates a batch of updates, loads their rows of every matrix, and only then computes terms, so
// that the batch waits for each level of memory once.
template <typename Source, typename Columns>
class TermReader<ComputedJob<Source>, Columns>
    : public UpdateQueue<typename Columns::Place, kUpdatesInFlight<Source, Columns>> {
  using Place = typename Columns::Place;
  using Element = typename Source::Element;
  static constexpr int kBatch = kUpdatesInFlight<Source, Columns>;
  static constexpr int kMatrices = kMatrixCount<Source>;
  static constexpr int kVector = Columns::kVector;

  // A thread's adjacent elements of one row, as the widest words that they fill.
  static constexpr int kBytes = kVector * sizeof(Element);
  using Word = std::conditional_t<kBytes >= 16, uint4, BitsOf<Elements<Element, kVector>>>;
  using Raw = Elements<Word, kBytes / sizeof(Word)>;

 public:
  __device__ __forceinline__ TermReader(const ComputedJob<Source>& job, const Segments& segments,
                                        int step)
      : UpdateQueue<Place, kBatch>(segments, step), source_(job.source) {}

  template <typename Visit>
  __device__ __forceinline__ void read(int64_t key, Place first, Place end, const Columns& columns,
                                       Place next, Visit visit) {
    const int step = this->step_;
#pragma unroll 1
    for (bool more = true; more;) {
      const Place count = end - first;
      const auto has = [&](int i) { return i * step < count; };
      typename Source::Update located[kBatch];
      Raw loaded[kBatch][kMatrices];
      // Past the end, the first update stands in, which spares the loads a branch.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        located[i] =
            source_.locate(key, has(i) ? this->updates_[i] : this->updates_[0], columns[0]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          loaded[i][m] = load(source_.matrices[m], located[i].rows[m], columns[0]);
        }
      }
      more = count > kBatch * step;
      first += kBatch * step;
      this->aim(more ? first : next);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (has(i)) visit(terms_of(located[i], loaded[i], columns), 0);
      }
    }
  }

 private:
  __device__ __forceinline__ static Raw load(const Rows& matrix, int64_t row, int64_t column) {
    const auto* words = reinterpret_cast<const Word*>(
        kVector == 1 ? matrix.at<Element>(row, column) : matrix.at<Element>(row, 0) + column);
    Raw raw;
#pragma unroll
    for (Word& word : raw.values) word = __ldg(words++);
    return raw;
  }

  __device__ __forceinline__ Elements<typename Source::Term, kVector> terms_of(
      const typename Source::Update& located, const Raw (&loaded)[kMatrices],
      const Columns& columns) const {
    Elements<typename Source::Term, kVector> terms;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      Element elements[kMatrices];
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        elements[m] = bit_cast<Elements<Element, kVector>>(loaded[m]).values[i];
      }
      terms.values[i] = source_.term(located, elements, columns[i]);
    }
    return terms;
  }

  const Source& source_;
};

template <TermSource Source>
void TermKernel<Source>::sum(const ScatterJob& job, const Segments& segments,
                             const Context& context) {
  const ComputedJob<Source> computed{job, *static_cast<const Source*>(job.computed->source)};
  launch_float_sums<typename Source::Result>(computed, segments, context);
}

}  // namespace torchops::cuda
