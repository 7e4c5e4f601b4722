// Derivatives of the operators in operators.cpp and matches.cpp. Each is written with those
// operators again, so it is exact, reuses both groupings and has derivatives of its own.
#include "ops/grouping/calls.h"

namespace torchops::ops::grouped {
namespace {

// A float32 holds every count up to here.
constexpr int64_t kMaxFloatCount = 1 << 24;

// The number of updates in each group, shaped to broadcast to `rows`.
Tensor counts_like(TensorList groups, const Tensor& rows) {
  const GroupTensors grouping{groups};
  const Tensor& offsets = grouping.offsets();
  Tensor counts = offsets.slice(0, 1) - offsets.slice(0, 0, -1);
  while (counts.dim() < rows.dim()) counts = counts.unsqueeze(-1);
  return counts;
}

// Inputs: src, weights. Saved: src if weights need a gradient, weights if src does; whether it is a
// mean, src's type, the weights' dims of heads.
Gradients sum_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  const Tensor share = saved.constant<bool>(0)
                           ? divide_by_counts(grad, counts_like(groups, grad).clamp_min(1))
                           : grad;
  Gradients gradients(2);
  if (saved.needs_gradient[1]) {
    gradients[1] = dot_operator().call(share, rest[0], groups, gather, saved.constant(2), {});
  }
  if (saved.needs_gradient[0]) {
    gradients[0] = reduce(share, gather, groups, rest[1], saved.constant<at::ScalarType>(1));
  }
  return gradients;
}

// How many terms equal each result, as integers.
Tensor count_ties(const Tensor& src, const Tensor& result, TensorList groups, TensorList gather) {
  const GroupTensors grouping{groups};
  const bool is_short = TORCH_GUARD_OR_FALSE(grouping.count().sym_le(kMaxFloatCount));
  const at::ScalarType wide =
      is_short && src.scalar_type() != at::kDouble ? at::kFloat : at::kDouble;
  // A floating-point count takes one pass, but is not worth a wider copy of a row for each update.
  const bool in_floats = !gather.empty() || src.scalar_type() == wide;
  const at::ScalarType integers = grouping.offsets().scalar_type();
  const at::ScalarType rows = in_floats ? wide : src.scalar_type();
  const Tensor ones =
      at::ones_symint(src.sym_sizes().slice(1), src.options().dtype(in_floats ? wide : integers));
  return match_operator()
      .call(ones.expand_symint(src.sym_sizes()), result.detach().to(rows), src.detach().to(rows),
            groups, gather)
      .to(integers);
}

// Ties share equally. As in PyTorch, a NaN ties with nothing, which makes its group's shares NaN.
// `zero_ties` gives the shares of PyTorch's scatter_reduce onto zeros: it counts that zero among
// the ties even without include_self, and divides by the rounded count.
Tensor share_among_ties(const Tensor& values, const Tensor& src, const Tensor& result,
                        TensorList groups, TensorList gather, bool zero_ties) {
  const Tensor ties = count_ties(src, result, groups, gather);
  if (zero_ties) return values / (ties + result.eq(0)).to(values.scalar_type());
  return divide_by_counts(values, ties + counts_like(groups, result).eq(0));
}

// Inputs: src, and weights, which are absent. Saved: src, result; zero_ties.
Gradients extreme_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  const Tensor share =
      share_among_ties(grad, rest[0], rest[1], groups, gather, saved.constant<bool>(0));
  return {match_operator().call(share, rest[0], rest[1], gather, groups), Tensor()};
}

// The derivatives of prod and set need more than sums over groups; det_scatter has them.
Tensor reduce_by_scatter(const Tensor& src, GroupTensors groups, ScatterReduce reduction) {
  Tensor index = groups.keys();
  while (index.dim() < src.dim()) index = index.unsqueeze(-1);
  return scatter(empty_group_values(src, groups.size(), reduction == ScatterReduce::Prod), 0,
                 index.expand_symint(src.sym_sizes()), src, {kGroupingName, reduction, false});
}

Tensor reduce_autograd(c10::DispatchKeySet keys, const Tensor& src, TensorList groups,
                       TensorList gather, const std::optional<Tensor>& optional_weights,
                       std::string_view name, OptionalType dtype, bool zero_ties) {
  using enum ScatterReduce;
  const Tensor weights = optional_weights.value_or(Tensor());
  const ScatterReduce reduction = parse_scatter_reduce(kGroupingName, name);
  const bool is_extreme = reduction == Amax || reduction == Amin;
  TORCH_CHECK(!groups.empty() || reduction == Sum, "Grouping(): expected a grouping");
  History history(is_extreme ? "GroupExtremeBackward" : "GroupSumBackward",
                  is_extreme ? extreme_backward : sum_backward, src, weights);
  // Any other arguments go on to the kernel, which says what is wrong with them.
  if ((reduction == Prod || reduction == Set) && (history || has_tangent(src)) && gather.empty() &&
      !weights.defined() && !dtype && groups.size() >= GroupTensors::kMaxSize - 1 &&
      src.dim() > 0 && src.sym_size(0) == GroupTensors{groups}.count()) {
    return reduce_by_scatter(src, {groups}, reduction);
  }
  Tensor result = below_autograd(reduce_operator(), keys, src, groups, gather, optional_weights,
                                 name, dtype, zero_ties);
  if (history) {
    history.attach(result);
    save_sides(history, groups, gather);
    history.save(is_extreme || (weights.defined() && weights.requires_grad()) ? src : Tensor());
    if (is_extreme) {
      history.save_result(result);
      history.save_numbers({c10::SymInt(zero_ties ? 1 : 0)});
    } else {
      history.save(src.requires_grad() ? weights : Tensor());
      history.save_numbers({reduction == Mean ? 1 : 0, static_cast<int64_t>(src.scalar_type()),
                            weights.defined() ? weights.dim() - 1 : 0});
    }
  }
  if (!has_tangent(src, weights)) return result;
  Tensor change;
  if (is_extreme) {
    const Tensor total = match_operator().call(tangent(src), result, primal(src), groups, gather);
    change = share_among_ties(total, primal(src), result, groups, gather, zero_ties);
  } else {
    if (has_tangent(src)) {
      change = reduce(tangent(src), groups, gather, weights.defined() ? primal(weights) : weights,
                      dtype, name);
    }
    if (has_tangent(weights)) {
      const Tensor part = reduce(primal(src), groups, gather, tangent(weights), dtype, name);
      change = change.defined() ? change + part : part;
    }
  }
  set_tangent(result, change);
  return result;
}

// Input: values. Saved: own, other.
Gradients match_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  return {match_operator().call(grad, rest[1], rest[0], gather, groups)};
}

Tensor match_autograd(c10::DispatchKeySet keys, const Tensor& values, const Tensor& own,
                      const Tensor& other, TensorList groups, TensorList gather) {
  // `own` and `other` are only compared, so nothing flows to them.
  History history("GroupMatchBackward", match_backward, values);
  Tensor result = below_autograd(match_operator(), keys, values, own, other, groups, gather);
  if (history) {
    history.attach(result);
    save_sides(history, groups, gather);
    history.save(own);
    history.save(other);
  }
  if (has_tangent(values)) {
    set_tangent(result, match_operator().call(tangent(values), own, other, groups, gather));
  }
  return result;
}

// Inputs: self, src. Saved: positions; dim, src's length. The winner takes the whole gradient.
Gradients winners_backward(const Tensor& grad, const Saved& saved) {
  const Tensor& positions = saved.tensors[0];
  const int64_t dim = saved.constant(0);
  const c10::SymInt& length = saved.numbers[1];
  Gradients gradients(2);
  if (saved.needs_gradient[0]) gradients[0] = grad.masked_fill(positions.ne(length), 0);
  if (saved.needs_gradient[1]) {
    // No update wins two slots. Slots without a winner write to an extra last position, then cut
    // off.
    c10::SymDimVector sizes(grad.sym_sizes());
    sizes[dim] = length + 1;
    const Tensor zeros = at::zeros({}, grad.options()).expand_symint(sizes);
    gradients[1] = zeros.scatter(dim, positions, grad).narrow_symint(dim, 0, length);
  }
  return gradients;
}

// `self` may be undefined, for zeros.
Winners differentiate_winners(Winners winners, const Tensor& self, int64_t dim, const Tensor& src) {
  const auto& [values, positions] = winners;
  const c10::SymInt length = src.sym_size(dim);
  if (History history("WinnersBackward", winners_backward, self, src); history) {
    history.attach(values);
    history.save(positions);
    history.save_numbers({c10::SymInt(dim), length});
  }
  if (has_tangent(self, src)) {
    c10::SymDimVector sizes(src.sym_sizes());
    sizes[dim] = 1;
    const Tensor padded = at::cat({tangent(src), at::zeros_symint(sizes, src.options())}, dim);
    const Tensor change = take(kGroupingName, padded, dim, positions);
    set_tangent(values, has_tangent(self) ? at::where(positions.ne(length), change, tangent(self))
                                          : change);
  }
  return winners;
}

Winners group_winners_autograd(c10::DispatchKeySet keys, const Tensor& src, TensorList groups,
                               bool largest, std::string_view name) {
  return differentiate_winners(below_autograd(winners_operator(), keys, src, groups, largest, name),
                               {}, 0, src);
}

Winners scatter_winners_autograd(c10::DispatchKeySet keys, const Tensor& self, int64_t dim,
                                 const Tensor& index, const Tensor& src, bool largest,
                                 bool include_self, std::string_view name) {
  static const auto op =
      find_operator<Winners(const Tensor&, int64_t, const Tensor&, const Tensor&, bool, bool,
                            std::string_view)>("detops::_scatter_winners");
  Winners winners = below_autograd(op, keys, self, dim, index, src, largest, include_self, name);
  return differentiate_winners(std::move(winners), self, at::maybe_wrap_dim(dim, src.dim()), src);
}

}  // namespace

TORCH_LIBRARY_IMPL(detops, Autograd, m) {
  m.impl("_group_reduce", TORCH_FN(reduce_autograd));
  m.impl("_group_match", TORCH_FN(match_autograd));
  m.impl("_group_winners", TORCH_FN(group_winners_autograd));
  m.impl("_scatter_winners", TORCH_FN(scatter_winners_autograd));
}

}  // namespace torchops::ops::grouped
