// The reductions of groups that need only an element's width: wrapping sums, extremes and picks.
#include "cuda/segment/kernel.cuh"

namespace torchops::cuda {
namespace {

template <typename Bits>
using Register = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

template <typename Bits>
struct IntegerSumReducer {
  using Value = Bits;
  using State = Register<Bits>;
  static constexpr bool kIsFloatSum = false, kNeedsUpdates = false;
  bool is_signed;

  __device__ __forceinline__ void add(State& state, Bits term, int64_t) const { state += term; }

  __device__ __forceinline__ void merge(State& state, State other) const { state += other; }

  __device__ __forceinline__ bool finish(const ScatterJob& job, State state, Bits self,
                                         int64_t count, int64_t, int64_t, Bits& result) const {
    result = integer_slot_result(static_cast<Bits>(state), self, count, job.rule, is_signed);
    return true;
  }
};

template <typename Bits>
struct ExtremeReducer {
  using Value = Bits;
  using State = Register<Bits>;
  static constexpr bool kIsFloatSum = false, kNeedsUpdates = false;
  Ordering<Bits> ordering;

  __device__ __forceinline__ void add(State& state, Bits term, int64_t) const {
    merge(state, ordering.key(term));
  }

  __device__ __forceinline__ void merge(State& state, State other) const {
    state = greater(state, other);
  }

  __device__ __forceinline__ bool finish(const ScatterJob& job, State state, Bits self,
                                         int64_t count, int64_t, int64_t, Bits& result) const {
    if (job.include_self) add(state, self, 0);
    result = count == 0 ? self : ordering.value(static_cast<Bits>(state));
    return true;
  }
};

// Picks one update: the first with the largest key, or for Set the last of all.
template <typename Bits>
struct PickReducer {
  using Value = Bits;
  struct State {
    uint64_t rank;  // breaks ties; larger wins
    Register<Bits> key;
  };
  static constexpr bool kIsFloatSum = false, kNeedsUpdates = true;
  Ordering<Bits> ordering;
  bool takes_last;

  __device__ __forceinline__ void add(State& state, Bits term, int64_t update) const {
    merge(state, takes_last
                     ? State{static_cast<uint64_t>(update), 0}
                     : State{~static_cast<uint64_t>(update), ordering.key_with_equal_zeros(term)});
  }

  __device__ __forceinline__ void merge(State& state, const State& other) const {
    if (other.key > state.key || (other.key == state.key && other.rank > state.rank)) state = other;
  }

  __device__ __forceinline__ bool finish(const ScatterJob& job, const State& state, Bits self,
                                         int64_t count, int64_t key, int64_t column,
                                         Bits& result) const {
    const bool self_wins = count == 0 || (!takes_last && job.include_self &&
                                          ordering.key_with_equal_zeros(self) >= state.key);
    const auto update = static_cast<int64_t>(takes_last ? state.rank : ~state.rank);
    result = self_wins
                 ? self
                 : *job.src.at<Bits>(job.source_rows ? job.source_rows[update] : update, column);
    if (job.positions != nullptr) {
      job.positions[key * job.width + column] =
          self_wins ? job.index.length : job.reader.position(update);
    }
    return true;
  }
};

}  // namespace

void reduce_segments_by_bits(const ScatterJob& job, const Segments& segments,
                             const Context& context) {
  visit_bits(job.dtype, [&]<typename Bits>(Bits) {
    const auto run_with = [&](const auto& reducer) {
      launch_segments(job, segments, reducer, context);
    };
    switch (combine_of(job)) {
      case Combine::IntegerSum:
        return run_with(IntegerSumReducer<Bits>{is_signed_integer(job.dtype)});
      case Combine::Extreme:
        return run_with(ExtremeReducer<Bits>{job.ordering<Bits>()});
      default:
        return run_with(PickReducer<Bits>{job.ordering<Bits>(), job.reduce == ScatterReduce::Set});
    }
  });
}

}  // namespace torchops::cuda
