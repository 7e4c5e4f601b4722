// The backward recursion of the CTC loss (Graves et al., 2006), for both devices.
//
// A target of n labels has 2n + 1 states: the labels, with a blank before, between and after. The
// result is each state's posterior at each time. Summing those by class is left to a scatter.
#pragma once

#include <cmath>

#include "core/numeric/float_format.h"

namespace torchops {

struct CtcProblem {
  DType dtype = DType::Float32;  // or Float64
  int64_t batch = 0, times = 0, classes = 0, states = 0, blank = 0;
  bool zero_infinity = false;
  const void* log_probs = nullptr;  // (times, batch, classes)
  int64_t time_stride = 0, batch_stride = 0, class_stride = 0;
  const int64_t* targets = nullptr;
  // Rows of `batch` each: the input lengths, the target lengths, and where the targets start.
  const int64_t* lengths = nullptr;
  // The rest are contiguous.
  const void *grad_loss = nullptr, *loss = nullptr;  // (batch)
  const void* log_alpha = nullptr;                   // (batch, times, states)

  int64_t* state_classes = nullptr;    // (batch, states)
  void* negated_posteriors = nullptr;  // (times, batch, states)
  void* scale = nullptr;               // (batch): grad_loss, or NaN where no alignment exists
  bool* has_no_gradient = nullptr;     // (times, batch)
  void* log_beta = nullptr;            // (batch, 2, states), scratch
};

// One sequence of the batch. Call start() for every state and mark() for every time. Then, from the
// last time back, call step() for every state.
template <typename T>
class CtcSequence {
 public:
  // `log_beta` has room for two rows of states.
  TORCHOPS_INLINE CtcSequence(const CtcProblem& problem, int64_t number, T* log_beta)
      : problem_(problem),
        number_(number),
        length_(problem.lengths[number]),
        states_(2 * problem.lengths[problem.batch + number] + 1),
        loss_(static_cast<const T*>(problem.loss)[number]),
        classes_(problem.state_classes + number * problem.states),
        log_beta_(log_beta) {}

  TORCHOPS_INLINE void start(int64_t state) const {
    const int64_t* labels = problem_.targets + problem_.lengths[2 * problem_.batch + number_];
    classes_[state] = state % 2 == 1 && state < states_ ? labels[state / 2] : problem_.blank;
    if (state > 0) return;
    static_cast<T*>(problem_.scale)[number_] =
        is_finite(loss_) ? static_cast<const T*>(problem_.grad_loss)[number_] : computed_nan<T>();
  }

  TORCHOPS_INLINE void mark(int64_t time) const {
    problem_.has_no_gradient[time * problem_.batch + number_] =
        time >= length_ || (problem_.zero_infinity && loss_ == static_cast<T>(INFINITY));
  }

  // What step() reads from memory. A GPU asks for it one step ahead.
  struct Inputs {
    T log_prob, log_alpha;
  };

  TORCHOPS_INLINE Inputs inputs(int64_t time, int64_t state) const {
    if (time < 0 || time >= length_ || state >= states_) return {};
    // The scatter reports a class that is out of range.
    const int64_t in_range = lesser(greater<int64_t>(classes_[state], 0), problem_.classes - 1);
    return {static_cast<const T*>(
                problem_.log_probs)[time * problem_.time_stride + number_ * problem_.batch_stride +
                                    in_range * problem_.class_stride],
            static_cast<const T*>(
                problem_.log_alpha)[(number_ * problem_.times + time) * problem_.states + state]};
  }

  // Whether a path may leave out the blank after this state.
  TORCHOPS_INLINE bool may_skip(int64_t state) const {
    return state + 2 < states_ && classes_[state + 2] != classes_[state];
  }

  TORCHOPS_INLINE void step(int64_t time, int64_t state, Inputs given, bool skips) const {
    T negated_posterior = 0;
    if (time < length_ && state < states_) {
      // Without this time's own probability, which alpha has, so that a zero gives no NaN.
      T onward = state + 2 >= states_ ? 0 : kNever;
      if (time + 1 < length_) {
        const T* next = log_beta_ + (time + 1) % 2 * problem_.states + state;
        onward = log_sum(next[0], state + 1 < states_ ? next[1] : kNever, skips ? next[2] : kNever);
      }
      log_beta_[time % 2 * problem_.states + state] = onward + given.log_prob;
      negated_posterior = -std::exp(given.log_alpha + onward + loss_);
    }
    static_cast<T*>(
        problem_.negated_posteriors)[(time * problem_.batch + number_) * problem_.states + state] =
        negated_posterior;
  }

 private:
  static constexpr T kNever = -static_cast<T>(INFINITY);

  TORCHOPS_INLINE static T log_sum(T a, T b, T c) {
    const T largest = greater(a, greater(b, c));
    const T shift = largest == kNever ? 0 : largest;
    return std::log(std::exp(a - shift) + std::exp(b - shift) + std::exp(c - shift)) + shift;
  }

  const CtcProblem& problem_;
  int64_t number_, length_, states_;
  T loss_;
  int64_t* classes_;
  T* log_beta_;
};

}  // namespace torchops
