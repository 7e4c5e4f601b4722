// vmap rules of the operators behind torchops.Grouping. The batch becomes dim 1, the first dim of
// a row, so that weights and scores see it as more heads.
#include "ops/compat/batched_gradients.h"
#include "ops/compat/vmap.h"
#include "ops/grouping/calls.h"

namespace torchops::ops::grouped {
namespace {

// Moves the batch into the rows of a call's tensors, if any of them has one.
class RowBatch {
 public:
  template <typename... Tensors>
  RowBatch(TensorList groups, TensorList gather, const Tensors&... tensors)
      : is_batched_(level_.any_batched(tensors...)) {
    TORCH_CHECK(!level_.any_batched(groups, gather),
                "Grouping(): vmap needs one grouping for the whole batch");
  }

  int64_t dims() const { return is_batched_ ? 1 : 0; }

  Tensor rows(const Tensor& tensor) const {
    if (!is_batched_) return tensor;
    TORCH_CHECK(tensor.dim() >= 1, "Grouping(): each tensor must have at least one dim");
    return level_.unwrap(tensor).transpose(0, 1);
  }

  Tensor one_row(const Tensor& tensor) const {
    return is_batched_ ? level_.unwrap(tensor) : tensor;
  }

  Tensor wrap(const Tensor& result, int64_t batch_dim = 1) const {
    return is_batched_ ? level_.wrap(result.movedim(batch_dim, 0)) : result;
  }

 private:
  VmapLevel level_;
  bool is_batched_;
};

Tensor reduce_batched(const Tensor& src, TensorList groups, TensorList gather,
                      const std::optional<Tensor>& weights, std::string_view name,
                      OptionalType dtype, bool zero_ties) {
  const RowBatch batch(groups, gather, src, weights);
  const auto row_weights =
      weights && weights->defined() ? std::optional(batch.rows(*weights)) : std::nullopt;
  return batch.wrap(
      reduce_operator().call(batch.rows(src), groups, gather, row_weights, name, dtype, zero_ties));
}

Tensor match_batched(const Tensor& values, const Tensor& own, const Tensor& other,
                     TensorList groups, TensorList gather) {
  const RowBatch batch(groups, gather, values, own, other);
  return batch.wrap(match_operator().call(batch.rows(values), batch.rows(own), batch.rows(other),
                                          groups, gather));
}

Winners winners_batched(const Tensor& src, TensorList groups, bool largest, std::string_view name) {
  const RowBatch batch(groups, {}, src);
  const auto [values, positions] = winners_operator().call(batch.rows(src), groups, largest, name);
  return {batch.wrap(values), batch.wrap(positions)};
}

Tensor dot_batched(const Tensor& own, const Tensor& other, TensorList groups, TensorList gather,
                   int64_t head_dims, OptionalType dtype) {
  const RowBatch batch(groups, gather, own, other);
  return batch.wrap(dot_operator().call(batch.rows(own), batch.rows(other), groups, gather,
                                        head_dims + batch.dims(), dtype));
}

Tensor score_batched(const Tensor& own, const Tensor& other, const Tensor& attention,
                     TensorList groups, TensorList gather, double slope, OptionalType dtype) {
  const RowBatch batch(groups, gather, own, other, attention);
  return batch.wrap(score_operator().call(batch.rows(own), batch.rows(other),
                                          batch.one_row(attention), groups, gather, slope, dtype));
}

Tensor score_gradient_batched(const Tensor& grad, const Tensor& own, const Tensor& other,
                              const Tensor& attention, TensorList groups, TensorList gather,
                              double slope, bool of_attention) {
  const RowBatch batch(groups, gather, grad, own, other, attention);
  return batch.wrap(
      score_gradient_operator().call(batch.rows(grad), batch.rows(own), batch.rows(other),
                                     batch.one_row(attention), groups, gather, slope, of_attention),
      of_attention ? 0 : 1);
}

}  // namespace

TORCH_LIBRARY_IMPL(detops, FuncTorchBatched, m) {
  m.impl("_group_reduce", TORCH_FN(reduce_batched));
  m.impl("_group_match", TORCH_FN(match_batched));
  m.impl("_group_winners", TORCH_FN(winners_batched));
  m.impl("_group_dot", TORCH_FN(dot_batched));
  m.impl("_group_score", TORCH_FN(score_batched));
  m.impl("_group_score_gradient", TORCH_FN(score_gradient_batched));
}

TORCH_LIBRARY_IMPL(detops, Batched, m) {
  for (const char* name :
       {"_group_reduce", "_group_match", "_group_dot", "_group_score", "_group_score_gradient"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<call_for_each_sample>());
  }
}

}  // namespace torchops::ops::grouped
