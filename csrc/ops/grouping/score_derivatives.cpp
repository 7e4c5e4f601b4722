// Derivatives of the operators in scores.cpp. Each step rounds where autograd rounds it for the
// same formula on gathered rows.
#include <bit>

#include "ops/grouping/calls.h"
#include "ops/reduce/reduce.h"

namespace torchops::ops::grouped {
namespace {

// Inputs and saved: own, other.
Gradients dot_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  const at::ScalarType own_type = rest[0].scalar_type();
  const at::ScalarType other_type = rest[1].scalar_type();
  const Tensor weights = grad.to(at::promote_types(own_type, other_type));
  return {
      saved.needs_gradient[0] ? reduce(rest[1], groups, gather, weights, own_type) : Tensor(),
      saved.needs_gradient[1] ? reduce(rest[0], gather, groups, weights, other_type) : Tensor()};
}

Tensor dot_autograd(c10::DispatchKeySet keys, const Tensor& own, const Tensor& other,
                    TensorList groups, TensorList gather, int64_t head_dims, OptionalType dtype) {
  History history("GroupDotBackward", dot_backward, own, other);
  Tensor result =
      below_autograd(dot_operator(), keys, own, other, groups, gather, head_dims, dtype);
  if (history) {
    history.attach(result);
    save_sides(history, groups, gather);
    history.save(own);
    history.save(other);
  }
  if (has_tangent(own, other)) {
    const auto dot = [&](const Tensor& a, const Tensor& b) {
      return dot_operator().call(a, b, groups, gather, head_dims, dtype);
    };
    set_tangent(result, dot(tangent(own), primal(other)) + dot(primal(own), tangent(other)));
  }
  return result;
}

// Forward mode and second derivatives of GATv2's score go through these two, and so store a row
// for each update.

Tensor sums_of_pairs(const Tensor& own, const Tensor& other, TensorList groups, TensorList gather) {
  return reduce(own, {}, groups) + reduce(other, {}, gather);
}

Tensor sum_exactly(const Tensor& terms, int64_t dim, OptionalType dtype = {}) {
  return dispatch_reduce_axis(terms, {dim}, "sum", false, dtype);
}

Tensor score_gradient_autograd(c10::DispatchKeySet keys, const Tensor& grad, const Tensor& own,
                               const Tensor& other, const Tensor& attention, TensorList groups,
                               TensorList gather, double slope, bool of_attention) {
  if (!needs_history(grad, own, other, attention) && !has_tangent(grad, own, other, attention)) {
    return below_autograd(score_gradient_operator(), keys, grad, own, other, attention, groups,
                          gather, slope, of_attention);
  }
  const Tensor sums = sums_of_pairs(own, other, groups, gather);
  if (of_attention) return sum_exactly(grad.unsqueeze(-1) * at::leaky_relu(sums, slope), 0);
  const Tensor passed = (grad.unsqueeze(-1) * attention).to(own.scalar_type());
  return reduce(at::leaky_relu_backward(passed, sums, slope, /*self_is_result=*/false), groups, {});
}

// Inputs and saved: own, other, attention; the slope's bits, in two halves.
Gradients score_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  const auto slope =
      std::bit_cast<double>(std::array{saved.constant<uint32_t>(0), saved.constant<uint32_t>(1)});
  const Tensor weights = grad.to(rest[2].scalar_type());
  const auto& op = score_gradient_operator();
  Gradients gradients(3);
  if (saved.needs_gradient[0]) {
    gradients[0] = op.call(weights, rest[0], rest[1], rest[2], groups, gather, slope, false);
  }
  if (saved.needs_gradient[1]) {
    gradients[1] = op.call(weights, rest[1], rest[0], rest[2], gather, groups, slope, false);
  }
  if (saved.needs_gradient[2]) {
    gradients[2] = op.call(weights, rest[0], rest[1], rest[2], groups, gather, slope, true);
  }
  return gradients;
}

Tensor score_autograd(c10::DispatchKeySet keys, const Tensor& own, const Tensor& other,
                      const Tensor& attention, TensorList groups, TensorList gather, double slope,
                      OptionalType dtype) {
  History history("GroupScoreBackward", score_backward, own, other, attention);
  Tensor result =
      below_autograd(score_operator(), keys, own, other, attention, groups, gather, slope, dtype);
  if (history) {
    history.attach(result);
    save_sides(history, groups, gather);
    history.save(own);
    history.save(other);
    history.save(attention);
    const auto [low, high] = std::bit_cast<std::array<uint32_t, 2>>(slope);
    history.save_numbers({c10::SymInt(int64_t{low}), c10::SymInt(int64_t{high})});
  }
  if (has_tangent(own, other, attention)) {
    const Tensor sums = sums_of_pairs(primal(own), primal(other), groups, gather);
    const Tensor change =
        at::leaky_relu_backward(sums_of_pairs(tangent(own), tangent(other), groups, gather), sums,
                                slope, /*self_is_result=*/false);
    const Tensor terms =
        change * primal(attention) + at::leaky_relu(sums, slope) * tangent(attention);
    set_tangent(result, sum_exactly(terms, -1, dtype));
  }
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(detops, Autograd, m) {
  m.impl("_group_dot", TORCH_FN(dot_autograd));
  m.impl("_group_score", TORCH_FN(score_autograd));
  m.impl("_group_score_gradient", TORCH_FN(score_gradient_autograd));
}

}  // namespace torchops::ops::grouped
