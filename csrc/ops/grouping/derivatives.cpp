// Derivatives of the operators in operators.cpp. Each is written with those operators again, so it
// is exact, reuses both groupings and has derivatives of its own.
#include "ops/compat/autograd.h"
#include "ops/grouping/operators.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {
namespace {

namespace grouped {

using at::Tensor;
using at::TensorList;
using Gradients = std::vector<Tensor>;
using Winners = std::tuple<Tensor, Tensor>;

const auto& reduce_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, TensorList, TensorList, const std::optional<Tensor>&,
                           std::string_view)>("detops::_group_reduce");
  return op;
}

const auto& dot_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, const Tensor&, TensorList, TensorList)>(
          "detops::_group_dot");
  return op;
}

const auto& match_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, const Tensor&, const Tensor&, TensorList, TensorList)>(
          "detops::_group_match");
  return op;
}

Tensor reduce(const Tensor& src, TensorList groups, TensorList gather, const Tensor& weights,
              std::string_view name = "sum") {
  return reduce_operator().call(src, groups, gather,
                                weights.defined() ? std::optional(weights) : std::nullopt, name);
}

void save_sides(History& history, TensorList groups, TensorList gather) {
  for (const TensorList side : {groups, gather}) {
    for (size_t i = 0; i < GroupTensors::kMaxSize; ++i) {
      history.save(i < side.size() ? side[i] : Tensor());
    }
  }
}

// What save_sides() saved first, and the tensors saved after that.
struct Sides {
  TensorList groups, gather, rest;

  explicit Sides(const Saved& saved)
      : groups(side(saved, 0)),
        gather(side(saved, GroupTensors::kMaxSize)),
        rest(TensorList(saved.tensors).slice(2 * GroupTensors::kMaxSize)) {}

 private:
  static TensorList side(const Saved& saved, size_t first) {
    size_t size = 0;
    while (size < GroupTensors::kMaxSize && saved.tensors[first + size].defined()) ++size;
    return TensorList(saved.tensors).slice(first, size);
  }
};

// The number of updates in each group, shaped to broadcast to `rows`.
Tensor counts_like(TensorList groups, const Tensor& rows) {
  const GroupTensors grouping{groups};
  const Tensor& offsets = grouping.offsets();
  Tensor counts = offsets.slice(0, 1) - offsets.slice(0, 0, -1);
  while (counts.dim() < rows.dim()) counts = counts.unsqueeze(-1);
  return counts;
}

// Inputs: src, weights. Saved: src if weights need a gradient, weights if src does, and whether it
// is a mean.
Gradients sum_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  const Tensor share = saved.constant<bool>(0)
                           ? divide_by_counts(grad, counts_like(groups, grad).clamp_min(1))
                           : grad;
  return {saved.needs_gradient[0] ? reduce(share, gather, groups, rest[1]) : Tensor(),
          saved.needs_gradient[1] ? dot_operator().call(share, rest[0], groups, gather) : Tensor()};
}

// Ties share equally. As in PyTorch, a NaN ties with nothing, which makes its group's shares NaN.
Tensor share_among_ties(const Tensor& values, const Tensor& src, const Tensor& result,
                        TensorList groups, TensorList gather) {
  const Tensor counts = counts_like(groups, result);
  const Tensor ones = at::ones({}, counts.options()).expand_symint(src.sym_sizes());
  const Tensor ties = match_operator().call(ones, result.detach(), src.detach(), groups, gather);
  return divide_by_counts(values, ties + counts.eq(0));
}

// Inputs: src, and weights, which are absent. Saved: src, result.
Gradients extreme_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  const Tensor share = share_among_ties(grad, rest[0], rest[1], groups, gather);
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
                       std::string_view name) {
  using enum ScatterReduce;
  const Tensor weights = optional_weights.value_or(Tensor());
  const ScatterReduce reduction = parse_scatter_reduce(kGroupingName, name);
  const bool is_extreme = reduction == Amax || reduction == Amin;
  TORCH_CHECK(!groups.empty() || reduction == Sum, "Grouping(): expected a grouping");
  History history(is_extreme ? "GroupExtremeBackward" : "GroupSumBackward",
                  is_extreme ? extreme_backward : sum_backward, src, weights);
  // Any other arguments go on to the kernel, which says what is wrong with them.
  if ((reduction == Prod || reduction == Set) && (history || has_tangent(src)) && gather.empty() &&
      !weights.defined() && src.dim() > 0 && src.sym_size(0) == GroupTensors{groups}.count()) {
    return reduce_by_scatter(src, {groups}, reduction);
  }
  Tensor result =
      below_autograd(reduce_operator(), keys, src, groups, gather, optional_weights, name);
  if (history) {
    history.attach(result);
    save_sides(history, groups, gather);
    history.save(is_extreme || (weights.defined() && weights.requires_grad()) ? src : Tensor());
    if (is_extreme) {
      history.save_result(result);
    } else {
      history.save(src.requires_grad() ? weights : Tensor());
      history.save_numbers({c10::SymInt(reduction == Mean ? 1 : 0)});
    }
  }
  if (!has_tangent(src, weights)) return result;
  Tensor change;
  if (is_extreme) {
    const Tensor total = match_operator().call(tangent(src), result, primal(src), groups, gather);
    change = share_among_ties(total, primal(src), result, groups, gather);
  } else {
    if (has_tangent(src)) {
      change =
          reduce(tangent(src), groups, gather, weights.defined() ? primal(weights) : weights, name);
    }
    if (has_tangent(weights)) {
      const Tensor part = reduce(primal(src), groups, gather, tangent(weights), name);
      change = change.defined() ? change + part : part;
    }
  }
  set_tangent(result, change);
  return result;
}

// Inputs and saved: own, other.
Gradients dot_backward(const Tensor& grad, const Saved& saved) {
  const auto [groups, gather, rest] = Sides(saved);
  return {saved.needs_gradient[0] ? reduce(rest[1], groups, gather, grad) : Tensor(),
          saved.needs_gradient[1] ? reduce(rest[0], gather, groups, grad) : Tensor()};
}

Tensor dot_autograd(c10::DispatchKeySet keys, const Tensor& own, const Tensor& other,
                    TensorList groups, TensorList gather) {
  History history("GroupDotBackward", dot_backward, own, other);
  Tensor result = below_autograd(dot_operator(), keys, own, other, groups, gather);
  if (history) {
    history.attach(result);
    save_sides(history, groups, gather);
    history.save(own);
    history.save(other);
  }
  if (has_tangent(own, other)) {
    set_tangent(result, dot_operator().call(tangent(own), primal(other), groups, gather) +
                            dot_operator().call(primal(own), tangent(other), groups, gather));
  }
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
  static const auto op = find_operator<Winners(const Tensor&, TensorList, bool, std::string_view)>(
      "detops::_group_winners");
  return differentiate_winners(below_autograd(op, keys, src, groups, largest, name), {}, 0, src);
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

}  // namespace grouped
}  // namespace

TORCH_LIBRARY_IMPL(detops, Autograd, m) {
  m.impl("_group_reduce", TORCH_FN(grouped::reduce_autograd));
  m.impl("_group_dot", TORCH_FN(grouped::dot_autograd));
  m.impl("_group_match", TORCH_FN(grouped::match_autograd));
  m.impl("_group_winners", TORCH_FN(grouped::group_winners_autograd));
  m.impl("_scatter_winners", TORCH_FN(grouped::scatter_winners_autograd));
}

}  // namespace torchops::ops
