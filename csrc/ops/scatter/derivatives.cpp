#include "ops/scatter/derivatives.h"

#include "ops/scatter/checks.h"

namespace torchops::ops {
namespace {

constexpr const char* kScatterBackward = "scatter_backward";

bool is_scatter_extreme(ScatterReduce reduce) {
  return reduce == ScatterReduce::Amax || reduce == ScatterReduce::Amin;
}

bool is_linear_scatter(ScatterReduce reduce) {
  return reduce != ScatterReduce::Prod && !is_scatter_extreme(reduce);
}

bool are_known_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}

// The part of `src` that the index covers, in the index's shape.
at::Tensor covered_by(const at::Tensor& index, at::Tensor src) {
  for (int64_t d = 0; d < src.dim(); ++d) {
    const c10::SymInt size = scatter_size(index, d);
    if (!are_known_equal(size, src.sym_size(d))) src = src.narrow_symint(d, 0, size);
  }
  return src.dim() == index.dim() ? src : src.reshape_symint(index.sym_sizes());
}

// The transpose of covered_by().
at::Tensor padded_to(c10::SymIntArrayRef sizes, at::Tensor covered) {
  if (sizes.empty()) return covered.reshape({});
  if (covered.dim() == 0) covered = covered.unsqueeze(0);
  std::vector<c10::SymInt> padding;
  bool is_smaller = false;
  for (int64_t d = covered.dim() - 1; d >= 0; --d) {
    padding.insert(padding.end(), {0, sizes[d] - covered.sym_size(d)});
    is_smaller = is_smaller || !are_known_equal(sizes[d], covered.sym_size(d));
  }
  return is_smaller ? at::constant_pad_nd_symint(covered, padding) : covered;
}

// Counts and positions are the same along every dim over which the index is expanded, so they are
// computed once there, and broadcast.
class SlotCensus {
 public:
  SlotCensus(const at::Tensor& table, int64_t dim, at::Tensor index)
      : sizes_(table.sym_sizes()), dim_(dim), index_(std::move(index)) {
    for (int64_t d = 0; d < index_.dim(); ++d) {
      if (d != dim && index_.sym_stride(d).maybe_as_int() == 0 &&
          are_known_equal(index_.sym_size(d), sizes_[d])) {
        index_ = index_.narrow(d, 0, 1);
        sizes_[d] = 1;
      }
    }
  }

  // How many updates each slot gets.
  at::Tensor counts() const {
    return reduced(at::ones({}, options()).expand_symint(index_.sym_sizes()), ScatterReduce::Sum);
  }

  // Whether a later update goes to the same slot.
  at::Tensor overwritten() const {
    c10::SymDimVector along_dim(index_.dim(), 1);
    if (index_.dim() > 0) along_dim[dim_] = index_.sym_size(dim_);
    const at::Tensor positions = at::arange(scatter_size(index_, dim_), options())
                                     .view_symint(along_dim)
                                     .expand_symint(index_.sym_sizes());
    return take(kScatterBackward, reduced(positions, ScatterReduce::Amax), dim_, index_) >
           positions;
  }

 private:
  at::TensorOptions options() const { return index_.options().dtype(at::kLong); }

  at::Tensor reduced(const at::Tensor& updates, ScatterReduce reduce) const {
    return scatter(at::zeros({}, options()).expand_symint(sizes_), dim_, index_, updates,
                   {kScatterBackward, reduce});
  }

  c10::SymDimVector sizes_;
  int64_t dim_;
  at::Tensor index_;
};

// d result = (self_weight × d self + the sum of src_weight × d src) / divisor.
// An undefined member stands for 1.
struct ScatterPartials {
  at::Tensor self_weight, src_weight, divisor;
};

at::Tensor weighted(const at::Tensor& tensor, const at::Tensor& weight) {
  return weight.defined() ? tensor * weight : tensor;
}

// The partial derivatives of prod, amax and amin.
class NonlinearScatter {
 public:
  // `call.self` is read only if the reduction includes it.
  NonlinearScatter(const ScatterCall& call, const at::Tensor& result)
      : dim_(call.dim),
        include_self_(call.options.include_self),
        index_(call.index),
        self_(include_self_ ? call.self : at::ones({}, result.options()).expand_as(result)),
        src_(covered_by(call.index, call.src)) {
    partials_ = call.options.reduce == ScatterReduce::Prod ? of_product() : of_extreme(result);
  }

  const ScatterPartials& partials() const { return partials_; }

 private:
  at::Tensor reduced(const at::Tensor& self, const at::Tensor& src, ScatterReduce reduce) const {
    return scatter(self, dim_, index_, src, {kScatterBackward, reduce, include_self_});
  }

  at::Tensor taken(const at::Tensor& table) const {
    return take(kScatterBackward, table, dim_, index_);
  }

  at::Tensor counted(const at::Tensor& self_mask, const at::Tensor& src_mask) const {
    const bool is_short = TORCH_GUARD_OR_FALSE(scatter_size(index_, dim_).sym_lt(INT32_MAX));
    const at::ScalarType type = is_short ? at::kInt : at::kLong;
    return reduced(self_mask.to(type), src_mask.to(type), ScatterReduce::Sum);
  }

  // Ties share evenly. Nothing equals a NaN result, so its gradients are NaN, as in PyTorch.
  ScatterPartials of_extreme(const at::Tensor& result) const {
    // An excluded `self` is no tie, and keeps all of a slot that gets no update.
    const at::Tensor self_wins = include_self_ ? self_ == result : self_.to(at::kBool);
    const at::Tensor src_wins = src_ == taken(result.detach());
    return {include_self_ ? self_wins : at::Tensor(), src_wins, counted(self_wins, src_wins)};
  }

  // A term's weight is the product of the others. With p the product of a slot's nonzero terms,
  // that is the whole product over a nonzero term, p for a lone zero, and p times the other zero
  // for one of two. Zeros stay in these formulas as factors, because their derivatives are not
  // zero.
  ScatterPartials of_product() const {
    struct Factors {
      explicit Factors(const at::Tensor& values)
          : is_zero(values == 0),
            nonzeros(at::where(is_zero, 1, values)),
            zeros(at::where(is_zero, values, 0)) {}
      at::Tensor is_zero, nonzeros, zeros;
    };
    const Factors self(self_);
    const Factors src(src_);
    const at::Tensor product = reduced(self.nonzeros, src.nonzeros, ScatterReduce::Prod);
    const at::Tensor zero_count = counted(self.is_zero, src.is_zero);
    const at::Tensor zero_sum = reduced(self.zeros, src.zeros, ScatterReduce::Sum);
    // A product that only overflowed must not turn the zeros into NaN.
    const at::Tensor finite = at::where(product.isfinite(), product, 0);
    const at::Tensor beside_one = at::where(zero_count == 1, finite, 0);
    const at::Tensor beside_two = at::where(zero_count == 2, finite, 0);
    const at::Tensor whole = at::where(zero_count == 0, product, beside_one * zero_sum);
    const at::Tensor for_zeros = at::where(zero_count == 1, product, beside_two * zero_sum);
    const auto others = [&](const Factors& terms, const auto& of_slot) {
      return at::where(terms.is_zero,
                       of_slot(for_zeros).addcmul(of_slot(beside_two), terms.zeros, -1),
                       of_slot(whole) / terms.nonzeros);
    };
    return {include_self_ ? others(self, std::identity()) : at::Tensor(),
            others(src, [&](const at::Tensor& table) { return taken(table); }), at::Tensor()};
  }

  int64_t dim_;
  bool include_self_;
  at::Tensor index_, self_, src_;
  ScatterPartials partials_;
};

at::Tensor conjugated(const at::Tensor& weight) {
  return weight.defined() ? weight.conj() : weight;
}

bool derivative_reads_self(const ScatterOptions& options) {
  return options.include_self && !is_linear_scatter(options.reduce);
}

void save_scatter_inputs(History& history, const ScatterCall& call) {
  const ScatterOptions& options = call.options;
  history.save(call.index);
  history.save(derivative_reads_self(options) ? call.self : at::Tensor());
  history.save(is_linear_scatter(options.reduce) ? at::Tensor() : call.src);
  history.save_numbers(
      {call.dim, static_cast<int64_t>(options.reduce), static_cast<int64_t>(options.include_self)});
  history.save_numbers(call.src.sym_sizes());
}

void save_scatter_result(History& history, const ScatterOptions& options,
                         const at::Tensor& result) {
  if (is_scatter_extreme(options.reduce)) history.save_result(result);
}

std::vector<at::Tensor> scatter_backward(const at::Tensor& grad, const Saved& saved) {
  const ScatterCall call{
      .self = saved.tensors[1],
      .dim = saved.constant(0),
      .index = saved.tensors[0],
      .src = saved.tensors[2],
      .options = {kScatterBackward, saved.constant<ScatterReduce>(1), saved.constant<bool>(2)}};
  const c10::SymIntArrayRef src_sizes = saved.sizes(3);
  const bool self_needs = saved.needs_gradient[0];
  const bool src_needs = saved.needs_gradient[1];
  if (is_known_empty(call.index)) {
    return {grad, src_needs ? at::zeros_symint(src_sizes, grad.options()) : at::Tensor()};
  }

  const ScatterReduce reduce = call.options.reduce;
  const bool self_takes_part = call.options.include_self && reduce != ScatterReduce::Set;
  at::Tensor counts;
  if (reduce == ScatterReduce::Mean || (self_needs && !self_takes_part)) {
    counts = SlotCensus(grad, call.dim, call.index).counts();
  }
  ScatterPartials partials;
  if (reduce == ScatterReduce::Mean) {
    partials.divisor = self_takes_part ? counts + 1 : counts.clamp_min(1);
  } else if (!is_linear_scatter(reduce)) {
    // A product needs only the result's shape.
    const at::Tensor& result = is_scatter_extreme(reduce) ? saved.tensors[3] : grad;
    partials = NonlinearScatter(call, result).partials();
  }
  const at::Tensor share =
      partials.divisor.defined() ? divide_by_counts(grad, partials.divisor) : grad;

  std::vector<at::Tensor> gradients(2);
  if (self_needs) {
    gradients[0] = self_takes_part ? weighted(share, conjugated(partials.self_weight))
                                   : grad.masked_fill(counts > 0, 0);
  }
  if (src_needs) {
    at::Tensor covered = weighted(take(kScatterBackward, share, call.dim, call.index),
                                  conjugated(partials.src_weight));
    if (reduce == ScatterReduce::Set) {
      covered = without_overwritten(covered, grad, call.dim, call.index);
    }
    gradients[1] = padded_to(src_sizes, covered);
  }
  return gradients;
}

at::Tensor scatter_tangent(ScatterCall call, const at::Tensor& result) {
  const at::Tensor self_tangent = tangent(call.self);
  const at::Tensor src_tangent = tangent(call.src);
  call.self = primal(call.self);
  call.src = primal(call.src);
  if (is_linear_scatter(call.options.reduce) || is_known_empty(call.index)) {
    return scatter(self_tangent, call.dim, call.index, src_tangent, call.options);
  }
  const ScatterPartials partials = NonlinearScatter(call, result).partials();
  const at::Tensor sum = scatter(weighted(self_tangent, partials.self_weight), call.dim, call.index,
                                 covered_by(call.index, src_tangent) * partials.src_weight,
                                 {call.options.op, ScatterReduce::Sum, call.options.include_self});
  return partials.divisor.defined() ? divide_by_counts(sum, partials.divisor) : sum;
}

}  // namespace

void differentiate(const ScatterCall& call, const at::Tensor& result) {
  History history("DetScatterBackward", scatter_backward, call.self, call.src);
  if (history) {
    save_scatter_inputs(history, call);
    history.attach(result);
  }
  if (has_tangent(call.self, call.src)) set_tangent(result, scatter_tangent(call, result));
  if (history) save_scatter_result(history, call.options, result);
}

void differentiate_in_place(ScatterCall call, c10::function_ref<void()> run) {
  const at::Tensor target = call.self;
  check_may_overwrite(target, call.src);
  History history("DetScatterBackward", scatter_backward, target, call.src);
  // The clone has the old values and its own copy of the old tangent.
  if (derivative_reads_self(call.options)) call.self = target.clone();
  if (history) save_scatter_inputs(history, call);
  run();
  if (history) history.rebase(target);
  if (has_tangent(call.self, call.src)) {
    update_tangent(target, scatter_tangent(call, primal(target)));
  }
  if (history) save_scatter_result(history, call.options, target);
}

at::Tensor without_overwritten(const at::Tensor& updates, const at::Tensor& table, int64_t dim,
                               const at::Tensor& index) {
  return updates.masked_fill(SlotCensus(table, dim, index).overwritten(), 0);
}

}  // namespace torchops::ops
