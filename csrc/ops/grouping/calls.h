// The operators behind torchops.Grouping through the dispatcher, for their derivatives and vmap
// rules. Their schemas are beside their kernels.
#pragma once

#include "ops/compat/autograd.h"
#include "ops/grouping/operators.h"

namespace torchops::ops::grouped {

using at::Tensor;
using at::TensorList;
using Gradients = std::vector<Tensor>;
using OptionalType = std::optional<at::ScalarType>;
using Winners = std::tuple<Tensor, Tensor>;

inline const auto& reduce_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, TensorList, TensorList, const std::optional<Tensor>&,
                           std::string_view, OptionalType, bool)>("detops::_group_reduce");
  return op;
}

inline const auto& match_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, const Tensor&, const Tensor&, TensorList, TensorList)>(
          "detops::_group_match");
  return op;
}

inline const auto& winners_operator() {
  static const auto op = find_operator<Winners(const Tensor&, TensorList, bool, std::string_view)>(
      "detops::_group_winners");
  return op;
}

inline const auto& dot_operator() {
  static const auto op = find_operator<Tensor(const Tensor&, const Tensor&, TensorList, TensorList,
                                              int64_t, OptionalType)>("detops::_group_dot");
  return op;
}

inline const auto& score_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, const Tensor&, const Tensor&, TensorList, TensorList,
                           double, OptionalType)>("detops::_group_score");
  return op;
}

inline const auto& score_gradient_operator() {
  static const auto op =
      find_operator<Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&, TensorList,
                           TensorList, double, bool)>("detops::_group_score_gradient");
  return op;
}

// `weights` may be undefined.
inline Tensor reduce(const Tensor& src, TensorList groups, TensorList gather,
                     const Tensor& weights = {}, OptionalType type = {},
                     std::string_view name = "sum") {
  const auto given = weights.defined() ? std::optional(weights) : std::nullopt;
  return reduce_operator().call(src, groups, gather, given, name, type, false);
}

inline void save_sides(History& history, TensorList groups, TensorList gather) {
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

}  // namespace torchops::ops::grouped
