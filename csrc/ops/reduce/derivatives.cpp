// The derivatives and vmap rules of reduce_axis and argreduce. Every sum in a formula is exact.
#include "ops/compat/autograd.h"
#include "ops/compat/vmap.h"
#include "ops/reduce/reduce.h"
#include "ops/reduce/shape.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {
namespace {

using ValuesAndIndices = std::tuple<at::Tensor, at::Tensor>;

const auto& reduce_axis_operator() {
  static const auto op =
      find_operator<at::Tensor(const at::Tensor&, at::IntArrayRef, std::string_view, bool,
                               std::optional<at::ScalarType>, const at::Scalar&)>(
          "detops::reduce_axis");
  return op;
}

const auto& argreduce_operator() {
  static const auto op =
      find_operator<ValuesAndIndices(const at::Tensor&, int64_t, std::string_view, bool)>(
          "detops::argreduce");
  return op;
}

// The reduced dims of one call, and conversions between the shapes of its input and its result.
class ReducedDims {
 public:
  ReducedDims(DimMask mask, int64_t rank) {
    for (int64_t dim = 0; dim < rank; ++dim) {
      if (mask[dim]) dims_.push_back(dim);
    }
  }

  // A result as with keepdim.
  at::Tensor restore(at::Tensor result, int64_t rank) const {
    if (result.dim() == rank) return result;
    for (const int64_t dim : dims_) result = result.unsqueeze(dim);
    return result;
  }

  at::Tensor reduce(const at::Tensor& terms, std::string_view name, bool keepdim = true) const {
    return dispatch_reduce_axis(terms, dims_, name, keepdim);
  }

  c10::SymInt count(c10::SymIntArrayRef sizes) const {
    c10::SymInt terms = 1;
    for (const int64_t dim : dims_) terms *= sizes[dim];
    return terms;
  }

 private:
  at::DimVector dims_;
};

// For each factor, the product of the others, without reading a value on the host. The zeros are
// taken apart; a single other zero enters as a term, which keeps second derivatives right.
at::Tensor product_of_other_factors(const at::Tensor& factors, const ReducedDims& dims) {
  const at::Tensor is_zero = factors == 0;
  const at::Tensor nonzero = at::where(is_zero, 1, factors);
  const at::Tensor zeros = at::where(is_zero, factors, 0);
  const at::Tensor other_zeros = dims.reduce(is_zero, "sum") - is_zero.to(at::kLong);
  const at::Tensor of_zeros = at::where(other_zeros == 1, dims.reduce(zeros, "sum") - zeros,
                                        (other_zeros == 0).to(factors.scalar_type()));
  return dims.reduce(nonzero, "prod") / nonzero * of_zeros;
}

at::Tensor cast_terms(const at::Tensor& tensor, at::ScalarType type) {
  const bool drops_imaginary = tensor.is_complex() && !at::isComplexType(type);
  return (drops_imaginary ? at::real(tensor) : tensor).to(type);
}

// The derivative of a statistic by each term, in float32 or wider. A root that is 0 has none, and
// gives 0 as PyTorch's does.
at::Tensor statistic_slopes(const at::Tensor& self, const at::Tensor& reduced,
                            const ReducedDims& dims, Reduction reduction, double correction) {
  const at::ScalarType wide = at::promote_types(reduced.scalar_type(), at::kFloat);
  const at::Tensor result = dims.restore(reduced, self.dim()).to(wide);
  at::Tensor slopes = self.is_complex() ? self : self.to(reduced.scalar_type()).to(wide);
  if (reduction == Reduction::LogSumExp) return (slopes - result).exp();
  if (reduction != Reduction::Norm) {
    const at::Tensor count =
        at::scalar_tensor(dims.count(self.sym_sizes()), self.options().dtype(at::kDouble));
    const at::Tensor degrees = (count - correction).clamp_min(0);
    const at::Tensor divisor = (reduction == Reduction::Var ? degrees / 2 : degrees).to(wide);
    slopes = (slopes - dims.reduce(slopes, "mean")) / divisor;
    if (reduction == Reduction::Var) return slopes;
  }
  const at::Tensor is_zero = result == 0;
  return at::where(is_zero, 0, slopes / at::where(is_zero, 1, result));
}

// A SymInt has only 62 bits, so a word is saved in halves.
void save_word(History& history, uint64_t word) {
  history.save_numbers({static_cast<int64_t>(word >> 32), static_cast<int64_t>(word & UINT32_MAX)});
}

uint64_t saved_word(const Saved& saved, size_t first) {
  return (saved.constant<uint64_t>(first) << 32) | saved.constant<uint64_t>(first + 1);
}

// Saves the numbers (reduction, input type, dim mask, correction, input sizes...), and the input
// and the result where the formula needs them.
std::vector<at::Tensor> reduce_axis_backward(const at::Tensor& result_grad, const Saved& saved) {
  const auto reduction = saved.constant<Reduction>(0);
  const c10::SymIntArrayRef sizes = saved.sizes(6);
  const auto rank = static_cast<int64_t>(sizes.size());
  const ReducedDims dims(saved_word(saved, 2), rank);
  at::Tensor grad = dims.restore(result_grad, rank);

  if (reduction == Reduction::Mean) {
    grad = divide_by_counts(
        grad, at::scalar_tensor(dims.count(sizes).max(1), grad.options().dtype(at::kLong)));
  } else if (reduction == Reduction::Nansum) {
    grad = at::where(saved.tensors[0].isnan(), 0, grad);
  } else if (reduction == Reduction::Prod) {
    const at::Tensor factors = cast_terms(saved.tensors[0], grad.scalar_type());
    grad = grad * product_of_other_factors(factors, dims).conj();
  } else if (is_statistic(reduction)) {
    const auto correction = bit_cast<double>(saved_word(saved, 4));
    grad = grad * statistic_slopes(saved.tensors[0], saved.tensors[1], dims, reduction, correction);
  } else if (reduction != Reduction::Sum) {
    const at::Tensor ties = saved.tensors[0] == dims.restore(saved.tensors[1], rank);
    grad = divide_by_counts(grad, dims.reduce(ties, "sum")) * ties;
  }
  return {cast_terms(grad, saved.constant<at::ScalarType>(1)).expand_symint(sizes)};
}

at::Tensor reduce_axis_tangent(const at::Tensor& self, const at::Tensor& result,
                               const ReducedDims& dims, Reduction reduction, bool keepdim,
                               double correction) {
  if (is_statistic(reduction)) {
    const at::Tensor slopes = statistic_slopes(primal(self), result, dims, reduction, correction);
    const at::Tensor changes = at::real(slopes.conj() * tangent(self));
    return dims.reduce(changes, "sum", keepdim).to(result.scalar_type());
  }
  const at::Tensor terms = cast_terms(tangent(self), result.scalar_type());
  if (reduction == Reduction::Sum || reduction == Reduction::Mean) {
    return dims.reduce(terms, reduction_name(reduction), keepdim);
  }
  if (reduction == Reduction::Nansum) {
    return dims.reduce(at::where(primal(self).isnan(), 0, terms), "sum", keepdim);
  }
  if (reduction == Reduction::Prod) {
    const at::Tensor factors = cast_terms(primal(self), result.scalar_type());
    return dims.reduce(terms * product_of_other_factors(factors, dims), "sum", keepdim);
  }
  const at::Tensor ties = primal(self) == dims.restore(result, self.dim());
  return divide_by_counts(dims.reduce(at::where(ties, terms, 0), "sum", keepdim),
                          dims.reduce(ties, "sum", keepdim));
}

at::Tensor reduce_axis_autograd(c10::DispatchKeySet keys, const at::Tensor& self,
                                at::IntArrayRef dims, std::string_view reduce, bool keepdim,
                                std::optional<at::ScalarType> dtype, const at::Scalar& correction) {
  History history("ReduceAxisBackward", reduce_axis_backward, self);
  at::Tensor result =
      below_autograd(reduce_axis_operator(), keys, self, dims, reduce, keepdim, dtype, correction);
  if (!(history || has_tangent(self)) || !(result.is_floating_point() || result.is_complex())) {
    return result;
  }
  const Reduction reduction = parse_reduce_axis_name(reduce);
  const DimMask mask = reduced_dims(dims, self.dim());
  if (history) history.attach(result);
  if (has_tangent(self)) {
    set_tangent(result, reduce_axis_tangent(self, result, {mask, self.dim()}, reduction, keepdim,
                                            correction.toDouble()));
  }
  if (history) {  // after the tangent, which a saved result must carry
    history.save_numbers(
        {static_cast<int64_t>(reduction), static_cast<int64_t>(self.scalar_type())});
    save_word(history, mask.to_ullong());
    save_word(history, bit_cast<uint64_t>(correction.toDouble()));
    history.save_numbers(self.sym_sizes());
    if (reduction != Reduction::Sum && reduction != Reduction::Mean) history.save(self);
    if (reduction == Reduction::Amax || reduction == Reduction::Amin || is_statistic(reduction)) {
      history.save_result(result);
    }
  }
  return result;
}

// Saves the indices and the numbers (dim, input sizes...).
std::vector<at::Tensor> argreduce_backward(const at::Tensor& grad, const Saved& saved) {
  const int64_t dim = saved.constant(0);
  const c10::SymIntArrayRef sizes = saved.sizes(1);
  const auto rank = static_cast<int64_t>(sizes.size());
  if (rank == 0) return {grad};
  const ReducedDims dims(reduced_dims(dim, rank), rank);
  const at::Tensor zeros = grad.new_zeros({}).expand_symint(sizes);
  return {zeros.scatter(dim, dims.restore(saved.tensors[0], rank), dims.restore(grad, rank))};
}

ValuesAndIndices argreduce_autograd(c10::DispatchKeySet keys, const at::Tensor& self, int64_t dim,
                                    std::string_view reduce, bool keepdim) {
  History history("ArgreduceBackward", argreduce_backward, self);
  ValuesAndIndices results = below_autograd(argreduce_operator(), keys, self, dim, reduce, keepdim);
  const auto& [values, indices] = results;
  if (history) {
    history.attach(values);
    history.save(indices);
    history.save_numbers({dim});
    history.save_numbers(self.sym_sizes());
  }
  if (has_tangent(self)) {
    const bool squeezed = values.dim() < self.dim();
    const at::Tensor taken = tangent(self).gather(dim, squeezed ? indices.unsqueeze(dim) : indices);
    set_tangent(values, squeezed ? taken.squeeze(dim) : taken);
  }
  return results;
}

// A batch of 0-d tensors gets a dim of size 1 to reduce.
at::Tensor batch_to_reduce(const VmapLevel& level, const at::Tensor& self) {
  return self.dim() == 0 ? level.unwrap(self).unsqueeze(1) : level.unwrap(self);
}

at::Tensor reduce_axis_batched(const at::Tensor& self, at::IntArrayRef dims,
                               std::string_view reduce, bool keepdim,
                               std::optional<at::ScalarType> dtype, const at::Scalar& correction) {
  const VmapLevel level;
  if (!level.any_batched(self)) {
    return reduce_axis_operator().call(self, dims, reduce, keepdim, dtype, correction);
  }
  const DimMask mask = reduced_dims(dims, self.dim());
  const at::Tensor batch = batch_to_reduce(level, self);
  at::DimVector batch_dims;
  for (int64_t dim = 1; dim < batch.dim(); ++dim) {
    if (mask[dim - 1]) batch_dims.push_back(dim);
  }
  return level.wrap(reduce_axis_operator().call(batch, batch_dims, reduce,
                                                keepdim && self.dim() > 0, dtype, correction));
}

ValuesAndIndices argreduce_batched(const at::Tensor& self, int64_t dim, std::string_view reduce,
                                   bool keepdim) {
  const VmapLevel level;
  if (!level.any_batched(self)) return argreduce_operator().call(self, dim, reduce, keepdim);
  const auto [values, indices] = argreduce_operator().call(batch_to_reduce(level, self),
                                                           at::maybe_wrap_dim(dim, self.dim()) + 1,
                                                           reduce, keepdim && self.dim() > 0);
  return {level.wrap(values), level.wrap(indices)};
}

}  // namespace

at::Tensor dispatch_reduce_axis(const at::Tensor& self, at::IntArrayRef dims,
                                std::string_view reduce, bool keepdim,
                                std::optional<at::ScalarType> dtype) {
  return reduce_axis_operator().call(self, dims, reduce, keepdim, dtype, 1);
}

TORCH_LIBRARY_IMPL(detops, Autograd, m) {
  m.impl("reduce_axis", TORCH_FN(reduce_axis_autograd));
  m.impl("argreduce", TORCH_FN(argreduce_autograd));
}

TORCH_LIBRARY_IMPL(detops, FuncTorchBatched, m) {
  m.impl("reduce_axis", TORCH_FN(reduce_axis_batched));
  m.impl("argreduce", TORCH_FN(argreduce_batched));
}

}  // namespace torchops::ops
