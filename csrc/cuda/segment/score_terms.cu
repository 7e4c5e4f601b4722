#include "core/problem/score_terms.h"
#include "cuda/segment/term_kernel.cuh"

namespace torchops::cuda {

inline constexpr int kScoresInFlight = 4;

// The general reader would load `own` and the attention again for every update, and so has room for
// half as many updates in flight. This one loads what a group shares once.
template <typename T, typename Out, typename Columns>
class TermReader<ComputedJob<ScoreTerms<T, Out>>, Columns>
    : public UpdateQueue<typename Columns::Place, kScoresInFlight> {
  using Source = ScoreTerms<T, Out>;
  using Term = typename Source::Term;
  using Place = typename Columns::Place;
  static constexpr int kVector = Columns::kVector;
  using RowColumns = AdjacentColumns<T, kVector, Place>;

 public:
  __device__ __forceinline__ TermReader(const ComputedJob<Source>& job, const Segments& segments,
                                        int step)
      : UpdateQueue<Place, kScoresInFlight>(segments, step), source_(job.source) {}

  template <typename Visit>
  __device__ __forceinline__ void read(int64_t key, Place first, Place end, const Columns& columns,
                                       Place next, Visit visit) {
    if constexpr (std::is_same_v<T, Out>) {
      if (source_.attention != nullptr) {
        return read_as<false>(key, first, end, columns[0], next, visit);
      }
    }
    read_as<true>(key, first, end, columns[0], next, visit);
  }

 private:
  template <bool kOfAttention, typename Visit>
  __device__ __forceinline__ void read_as(int64_t key, Place first, Place end, Place column,
                                          Place next, Visit visit) {
    const RowColumns columns(column);
    const auto load = [&](int matrix, int64_t row) {
      const Rows& rows = source_.matrices[matrix];
      return columns.template load_constant<false>(
          row_at(columns.start(rows), row, rows.row_stride), rows);
    };
    typename RowColumns::Raw own[kOfAttention ? kScoresInFlight : 1];
    Term attention[kVector];
    if constexpr (!kOfAttention) {
      own[0] = load(Source::kOwn, key);
#pragma unroll
      for (int c = 0; c < kVector; ++c) attention[c] = source_.attention[column + c];
    }
#pragma unroll 1
    for (bool more = true; more;) {
      const Place count = end - first;
      const auto has = [&](int i) { return i * this->step_ < count; };
      Place own_rows[kScoresInFlight];
      Place other_rows[kScoresInFlight];
      Term gradients[kScoresInFlight];
#pragma unroll
      for (int i = 0; i < kScoresInFlight; ++i) {
        const Place update = has(i) ? this->updates_[i] : this->updates_[0];
        other_rows[i] = entry(source_.other_rows, update);
        if constexpr (kOfAttention) own_rows[i] = entry(source_.own_rows, update);
        gradients[i] = source_.gradients.at(update, column);
      }
      typename RowColumns::Raw other[kScoresInFlight];
#pragma unroll
      for (int i = 0; i < kScoresInFlight; ++i) {
        other[i] = load(Source::kOther, other_rows[i]);
        if constexpr (kOfAttention) own[i] = load(Source::kOwn, own_rows[i]);
      }
      more = count > kScoresInFlight * this->step_;
      first += kScoresInFlight * this->step_;
      this->aim(more ? first : next);
#pragma unroll
      for (int i = 0; i < kScoresInFlight; ++i) {
        if (!has(i)) continue;
        const auto a = RowColumns::unpack(own[kOfAttention ? i : 0]);
        const auto b = RowColumns::unpack(other[i]);
        Elements<Term, kVector> terms;
#pragma unroll
        for (int c = 0; c < kVector; ++c) {
          terms.values[c] =
              kOfAttention ? source_.attention_term(gradients[i], a.values[c], b.values[c])
                           : source_.own_term(gradients[i], a.values[c], b.values[c], attention[c]);
        }
        visit(terms, 0);
      }
    }
  }

  const Source& source_;
};

template struct TermKernel<ScoreTerms<Half, Half>>;
template struct TermKernel<ScoreTerms<Half, float>>;
template struct TermKernel<ScoreTerms<BFloat16, BFloat16>>;
template struct TermKernel<ScoreTerms<BFloat16, float>>;
template struct TermKernel<ScoreTerms<float, float>>;
template struct TermKernel<ScoreTerms<double, double>>;

}  // namespace torchops::cuda
