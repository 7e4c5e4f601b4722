#include "cpu/loss/loss.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cpu/common/runtime.h"

namespace torchops::cpu {
namespace {

// Tens of microseconds on one core, which repays waking another thread.
constexpr int64_t kSampleGrain = 4096;

std::optional<IndexFault> first_fault(const NllProblem& problem, bool has_any) {
  if (!has_any) return std::nullopt;
  const int64_t* bad = std::find_if(problem.labels, problem.labels + problem.samples,
                                    [&](int64_t label) { return problem.is_bad(label); });
  return problem.fault(bad - problem.labels);
}

template <typename T>
void run_ctc_sequence(const CtcProblem& problem, int64_t number) {
  const CtcSequence<T> sequence(problem, number,
                                static_cast<T*>(problem.log_beta) + 2 * number * problem.states);
  for (int64_t state = 0; state < problem.states; ++state) sequence.start(state);
  for (int64_t time = problem.times; time-- > 0;) {
    sequence.mark(time);
    for (int64_t state = 0; state < problem.states; ++state) {
      sequence.step(time, state, sequence.inputs(time, state), sequence.may_skip(state));
    }
  }
}

}  // namespace

std::optional<IndexFault> sum_nll(const NllProblem& problem) {
  bool has_bad_label = false;
  visit_float(problem.dtype, [&]<typename T>(T) {
    NllSums<T> total{};
    std::mutex mutex;
    parallel_for(problem.samples, kSampleGrain, [&](int64_t begin, int64_t end) {
      NllSums<T> sums{};
      bool is_bad = false;
      for (int64_t sample = begin; sample < end; ++sample) {
        const int64_t label = problem.labels[sample];
        is_bad |= problem.is_bad(label);
        sums.losses.add(problem.term(label, problem.score<T>(sample, label)));
        sums.weights.add(problem.weight<T>(label));
      }
      const std::scoped_lock lock(mutex);
      total.merge(sums);
      has_bad_label |= is_bad;
    });
    parallel_for(1, 1, [&](int64_t, int64_t) { problem.finish(total); });
  });
  return first_fault(problem, has_bad_label);
}

std::optional<IndexFault> write_nll_samples(const NllProblem& problem) {
  std::atomic<bool> has_bad_label{false};
  visit_float(problem.dtype, [&]<typename T>(T) {
    parallel_for(problem.samples, kSampleGrain, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin; sample < end; ++sample) {
        if (!problem.write_sample<T>(sample)) has_bad_label = true;
      }
    });
  });
  return first_fault(problem, has_bad_label);
}

void ctc_posteriors(const CtcProblem& problem) {
  const auto run =
      problem.dtype == DType::Float64 ? run_ctc_sequence<double> : run_ctc_sequence<float>;
  parallel_for(problem.batch, 1, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) run(problem, number);
  });
}

}  // namespace torchops::cpu
