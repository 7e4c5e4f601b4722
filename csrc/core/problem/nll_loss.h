// The negative log-likelihood loss and its gradient, for both devices.
#pragma once

#include "core/numeric/directed.h"
#include "core/numeric/divisor.h"
#include "core/numeric/exact_ratio.h"
#include "core/numeric/running_sum.h"
#include "core/problem/index_fault.h"

namespace torchops {

// In the order of at::Reduction.
enum class LossReduction : uint8_t { None, Mean, Sum };

template <typename T>
using LossTerm = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Start from NllSums<T>{}.
template <typename T, template <typename> typename Sum = ExactSum>
struct NllSums {
  Sum<LossTerm<T>> losses, weights;

  TORCHOPS_INLINE void merge(const NllSums& other) {
    losses.merge(other.losses);
    weights.merge(other.weights);
  }
};

// Scores of shape (batch, classes, pixels), and a label for each of the batch × pixels samples.
// A null pointer leaves out an input or an output.
struct NllProblem {
  const char* op = "";
  DType dtype = DType::Float32;
  LossReduction reduction = LossReduction::Mean;
  int64_t samples = 0, classes = 0, pixels = 1, ignored = 0;
  Divisor by_pixels;
  const int64_t* labels = nullptr;
  const void* weights = nullptr;  // for each class
  int64_t batch_stride = 0, class_stride = 0, pixel_stride = 0;

  const void* scores = nullptr;
  void* loss = nullptr;  // for each sample under None
  void* total_weight = nullptr;
  double* wide_total_weight = nullptr;  // for the backward pass, since float16 may not hold it

  // The backward pass writes grad_scores at the labels. A mean divides by wide_total_weight, or
  // without it by total_weight.
  const void* grad_loss = nullptr;
  int64_t grad_loss_stride = 0;
  void* grad_scores = nullptr;

  TORCHOPS_INLINE bool is_class(int64_t label) const { return label >= 0 && label < classes; }
  TORCHOPS_INLINE bool counts(int64_t label) const { return label != ignored && is_class(label); }
  TORCHOPS_INLINE bool is_bad(int64_t label) const { return label != ignored && !is_class(label); }

  TORCHOPS_INLINE IndexFault fault(int64_t sample) const {
    return {op, FaultKind::Index, labels[sample], sample, 0, classes};
  }

  TORCHOPS_INLINE int64_t offset(int64_t sample, int64_t label) const {
    const int64_t row = by_pixels.divide(sample);
    return row * batch_stride + label * class_stride + (sample - row * pixels) * pixel_stride;
  }

  // 0 for an ignored label, and NaN for a bad one.
  template <typename T>
  TORCHOPS_INLINE LossTerm<T> weight(int64_t label) const {
    if (!counts(label)) return label == ignored ? 0 : computed_nan<LossTerm<T>>();
    if (weights == nullptr) return 1;
    return static_cast<LossTerm<T>>(to_double(static_cast<const T*>(weights)[label]));
  }

  template <typename T>
  TORCHOPS_INLINE T score(int64_t sample, int64_t label) const {
    if (!counts(label) || scores == nullptr) return T{};
    return static_cast<const T*>(scores)[offset(sample, label)];
  }

  template <typename T>
  TORCHOPS_INLINE LossTerm<T> term(int64_t label, T score) const {
    return label == ignored ? 0 : -weight<T>(label) * static_cast<LossTerm<T>>(to_double(score));
  }

  // Consumes `sums`, of all samples.
  template <typename T>
  TORCHOPS_OUTLINE void finish(NllSums<T>& sums) const {
    if (wide_total_weight != nullptr) {
      *wide_total_weight = rounded<double>(sums.weights);
      return;
    }
    *static_cast<T*>(total_weight) = rounded<T>(sums.weights);
    *static_cast<T*>(loss) = reduction == LossReduction::Mean
                                 ? exact_ratio<T>(sums.losses, sums.weights)
                                 : rounded<T>(sums.losses);
  }

  // The same from intervals; false if they do not prove the results.
  template <typename T>
  TORCHOPS_INLINE bool try_finish(const NllSums<T, RunningSum>& sums) const {
    if (wide_total_weight != nullptr) return sums.weights.wide.try_round(*wide_total_weight);
    const auto losses = interval<T>(sums.losses);
    const auto total = interval<T>(sums.weights);
    T& result = *static_cast<T*>(loss);
    if (!total.try_round(*static_cast<T*>(total_weight))) return false;
    if (reduction == LossReduction::Sum) return losses.try_round(result);
    if constexpr (std::is_same_v<T, double>) {
      return weights == nullptr && total.lead >= 1 &&
             losses.try_round_mean(static_cast<int64_t>(total.lead), result);
    } else {
      if (!(total.low > 0)) return false;
      const double low = divide_down(losses.low, losses.low < 0 ? total.low : total.high);
      const double high = divide_up(losses.high, losses.high < 0 ? total.high : total.low);
      return BoundedSum<T>{low, high}.try_round(result) && is_finite(total.high);
    }
  }

  // One sample of a loss under None, or of any backward pass. False for a bad label.
  template <typename T>
  TORCHOPS_INLINE bool write_sample(int64_t sample) const {
    const int64_t label = labels[sample];
    if (grad_loss == nullptr) {
      static_cast<T*>(loss)[sample] = round_to<T>(term(label, score<T>(sample, label)));
      if (sample == 0) *static_cast<T*>(total_weight) = T{};
    } else if (counts(label)) {
      // The product is exact unless T is double.
      double gradient = -static_cast<double>(weight<T>(label)) *
                        to_double(static_cast<const T*>(grad_loss)[sample * grad_loss_stride]);
      if (reduction == LossReduction::Mean) {
        const double total = wide_total_weight != nullptr
                                 ? *wide_total_weight
                                 : to_double(*static_cast<const T*>(total_weight));
        gradient = std::is_same_v<T, double>
                       ? gradient / total
                       : divide_to_odd(total < 0 ? -gradient : gradient, fabs(total));
      }
      static_cast<T*>(grad_scores)[offset(sample, label)] = round_to<T>(gradient);
    }
    return !is_bad(label);
  }

 private:
  template <typename T>
  TORCHOPS_INLINE static BoundedSum<T> interval(const RunningSum<LossTerm<T>>& sum) {
    return bit_cast<BoundedSum<T>>(sum.interval());
  }

  template <typename T, typename Term>
  TORCHOPS_INLINE static T rounded(ExactSum<Term> sum) {
    if constexpr (std::is_same_v<T, Term>) {
      return sum.round();
    } else {
      ExactSum<Term> one{};
      one.add(1);
      return exact_ratio<T>(sum, one);
    }
  }
};

}  // namespace torchops
