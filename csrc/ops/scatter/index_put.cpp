// detops::_index_put, and _index_put_gradient, its transpose with respect to `values`. Each is the
// other's derivative. Both have shapes that do not depend on a mask's contents, so they compile.
#include "ops/assign/assign.h"
#include "ops/compat/autograd.h"
#include "ops/compat/vmap.h"
#include "ops/reduce/reduce.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/routing.h"
#include "ops/runtime/storage_checks.h"
#include "ops/scatter/by_address.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/copy_limits.h"
#include "ops/scatter/derivatives.h"
#include "ops/scatter/from_tensors.h"
#include "ops/scatter/index_selection.h"
#include "ops/scatter/passes.h"
#include "ops/scatter/strided.h"

namespace torchops::ops {
namespace {

constexpr const char* kIndexPut = "index_put";
constexpr const char* kIndexPutBackward = "index_put_backward";

const auto& index_put_operator() {
  static const auto op =
      find_operator<at::Tensor(const at::Tensor&, const OptionalIndices&, const at::Tensor&, bool)>(
          "detops::_index_put");
  return op;
}

const auto& put_gradient_operator() {
  static const auto op =
      find_operator<at::Tensor(const at::Tensor&, const OptionalIndices&, c10::SymIntArrayRef,
                               bool)>("detops::_index_put_gradient");
  return op;
}

void check_values_broadcast(const char* op, const at::Tensor& values,
                            c10::SymIntArrayRef selected) {
  TORCH_CHECK(at::is_expandable_to(values.sym_sizes(), selected), op, "(): values of shape ",
              values.sym_sizes(), " cannot be broadcast to the indexing result of shape ",
              selected);
}

// A lone mask that sets the same values wherever it is true needs no list of positions, whose
// length only the GPU knows. Returns false for any other call.
bool try_put_under_mask(const at::Tensor& out, const at::Tensor& self, const IndexedDims& dims,
                        const at::Tensor& values) {
  const auto& [dim, index] = dims.entries.front();
  if (dims.entries.size() > 1 || !is_mask(index) || index.device() != self.device()) return false;
  const at::IntArrayRef trailing = self.sizes().slice(dim + index.dim());
  at::DimVector one_position(trailing);
  one_position.insert(one_position.begin(), 1);
  // PyTorch casts a single value to the dtype of `self`.
  const bool is_single = values.numel() == 1;
  if (!is_single && !at::is_expandable_to(values.sizes(), one_position)) return false;
  if (!is_single) check_updates({.op = dims.op}, self, "values", values);
  if (explain_only({"mask", self.is_cpu() ? 0 : 1, 0})) return true;

  at::DimVector mask_sizes(index.sizes());
  mask_sizes.append(trailing.size(), 1);
  const at::Tensor mask = apart_from(out, index)->to(at::kBool).view(mask_sizes);
  // masked_fill_ refuses a value that the dtype cannot hold, and a copy to the GPU would wait.
  if (is_single && values.is_cpu() && (!self.is_cpu() || values.dtype() != self.dtype())) {
    (out.is_same(self) ? out : out.copy_(self)).masked_fill_(mask, values.item());
    return true;
  }
  const at::Tensor value = is_single ? values.squeeze().to(self.scalar_type()) : values;
  at::Tensor written = out;
  at::where_out(written, mask, *apart_from(out, value.expand(one_position)[0]), self);
  return true;
}

// A checked index_put without masks. `out` is `self` or a new tensor.
struct IndexPut {
  const at::Tensor& out;
  const at::Tensor& self;
  const IndexedDims& dims;
  const at::Tensor& values;
  ScatterOptions options;

  void run() const {
    Selection selection(dims, out);
    check_values_broadcast(options.op, values,
                           c10::fromIntArrayRefKnownNonNegative(selection.sizes()));
    const int64_t elements = c10::multiply_integers(selection.sizes());
    if (elements == 0 && out.numel() > 0) {
      if (!out.is_same(self)) out.copy_(self);
      return;
    }
    if (elements > 0 && out.numel() > 0 && copies_too_much(selection, elements) &&
        try_strided(/*in_passes=*/false)) {
      return;
    }
    run_or_fall_back([&] { scatter_by_keys(std::move(selection)); },
                     [&] { return elements > 0 && try_strided(/*in_passes=*/true); });
  }

 private:
  bool copies_too_much(const Selection& selection, int64_t elements) const {
    const bool copies_out = selection.copies_table(out);
    const bool copies_table = copies_out || (!out.is_same(self) && selection.copies_table(self));
    const int64_t copied =
        (copies_table ? out.numel() : 0) + (selection.copies_values(values) ? elements : 0);
    return (copies_out && dwarfs_updates(out.numel(), elements)) ||
           (copied > 0 && copied * out.element_size() > max_piece_bytes());
  }

  void scatter_by_keys(Selection selection) const {
    selection.compute_keys(dims, out);
    const at::Tensor slots = selection.to_slots(out);
    scatter_into_shared(slots, out.is_same(self) ? slots : selection.to_slots(self),
                        selection.dim(), selection.index(), selection.to_updates(values), options,
                        {.prior_fault = selection.fault_flag()});
    if (!slots.is_alias_of(out)) selection.copy_from_slots(out, slots);
  }

  bool try_strided(bool in_passes) const {
    out.mutable_data_ptr();
    IndexedDims apart = dims;
    for (auto& entry : apart.entries) entry.index = at::Tensor(*apart_from(out, entry.index));
    const auto terms = apart_from(out, values);
    MaybeStrided scatter = strided_index_put(out, in_passes ? self : out, apart, *terms, options);
    if (!scatter) return false;
    if (!in_passes && !out.is_same(self)) out.copy_(self);
    (in_passes ? scatter_in_passes : scatter_by_address)(*scatter, out.device());
    return true;
  }
};

at::Tensor index_put_kernel(const at::Tensor& self, const OptionalIndices& indices,
                            const at::Tensor& values, bool accumulate) {
  return index_put_out(kIndexPut, self, indices, values, accumulate, {});
}

// _index_put with indices[places[i]] = tensors[i], for torch.jit.trace.
at::Tensor index_put_at(const at::Tensor& self, at::IntArrayRef places, at::TensorList tensors,
                        const at::Tensor& values, bool accumulate) {
  TORCH_CHECK(places.size() == tensors.size(), "_index_put_at(): each tensor needs one place");
  OptionalIndices indices;
  for (size_t i = 0; i < places.size(); ++i) {
    TORCH_CHECK_INDEX(std::cmp_greater_equal(places[i], indices.size()) &&
                          places[i] <= self.dim() + std::ssize(places),
                      kIndexPut, "(): too many indices for a tensor of ", self.dim(), " dims");
    indices.resize(places[i]);
    indices.push_back(tensors[i]);
  }
  return index_put_operator().call(self, indices, values, accumulate);
}

at::Tensor index_put_meta(const at::Tensor& self, const OptionalIndices& indices,
                          const at::Tensor& values, bool /*accumulate*/) {
  const IndexedDims dims(kIndexPut, self, indices);
  if (!dims.has_mask()) {
    check_updates({.op = kIndexPut}, self, "values", values);
    check_values_broadcast(kIndexPut, values, dims.selected_sizes(self));
  }
  return at::empty_like(self);
}

at::Tensor put_gradient_kernel(const at::Tensor& grad, const OptionalIndices& indices,
                               c10::SymIntArrayRef symbolic_sizes, bool accumulate) {
  const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(symbolic_sizes);
  IndexedDims dims(kIndexPutBackward, grad, indices);
  dims.resolve_masks(grad.device());
  Selection selection(dims, grad);
  TORCH_CHECK(at::is_expandable_to(sizes, selection.sizes()), kIndexPutBackward,
              "(): values of shape ", sizes,
              " cannot be broadcast to the indexing result of shape ", selection.sizes());
  selection.compute_keys(dims, grad);
  if (selection.index().numel() == 0) return at::zeros(sizes, grad.options());
  const at::Tensor slots = selection.to_slots(grad);
  at::Tensor updates = take_from(kIndexPutBackward, slots, selection.dim(), selection.index());
  if (!accumulate)
    updates = without_overwritten(updates, slots, selection.dim(), selection.index());

  at::Tensor selected = selection.from_updates(updates);
  const int64_t added = selected.dim() - std::ssize(sizes);
  at::DimVector broadcast;
  for (int64_t d = 0; d < selected.dim(); ++d) {
    if (selected.size(d) > 1 && (d < added || sizes[d - added] == 1)) broadcast.push_back(d);
  }
  if (!broadcast.empty()) selected = reduce_axis(selected, broadcast, Reduction::Sum, true, {});
  return selected.contiguous().view(sizes);
}

at::Tensor put_gradient_meta(const at::Tensor& grad, const OptionalIndices& /*indices*/,
                             c10::SymIntArrayRef sizes, bool /*accumulate*/) {
  return at::empty_symint(sizes, grad.options());
}

void save_put(History& history, const OptionalIndices& indices, bool accumulate,
              c10::SymIntArrayRef sizes) {
  for (size_t i = 0; i < indices.size(); ++i) history.save(indices.get(i).value_or(at::Tensor()));
  history.save_numbers({static_cast<int64_t>(accumulate)});
  history.save_numbers(sizes);
}

OptionalIndices saved_indices(const Saved& saved) {
  OptionalIndices indices;
  for (const at::Tensor& index : saved.tensors) {
    indices.push_back(index.defined() ? std::optional(index) : std::nullopt);
  }
  return indices;
}

std::vector<at::Tensor> index_put_backward(const at::Tensor& grad, const Saved& saved) {
  const OptionalIndices indices = saved_indices(saved);
  const bool accumulate = saved.constant<bool>(0);
  std::vector<at::Tensor> gradients(2);
  if (saved.needs_gradient[0]) {
    gradients[0] =
        accumulate ? grad
                   : index_put_operator().call(grad, indices, at::zeros({}, grad.options()), false);
  }
  if (saved.needs_gradient[1]) {
    gradients[1] = put_gradient_operator().call(grad, indices, saved.sizes(1), accumulate);
  }
  return gradients;
}

std::vector<at::Tensor> put_gradient_backward(const at::Tensor& grad, const Saved& saved) {
  return {index_put_operator().call(at::zeros_symint(saved.sizes(1), grad.options()),
                                    saved_indices(saved), grad, saved.constant<bool>(0))};
}

at::Tensor index_put_autograd(c10::DispatchKeySet keys, const at::Tensor& self,
                              const OptionalIndices& indices, const at::Tensor& values,
                              bool accumulate) {
  History history("DetIndexPutBackward", index_put_backward, self, values);
  at::Tensor result = below_autograd(index_put_operator(), keys, self, indices, values, accumulate);
  if (history) {
    history.attach(result);
    save_put(history, indices, accumulate, values.sym_sizes());
  }
  if (has_tangent(self, values)) {
    set_tangent(result,
                index_put_operator().call(tangent(self), indices, tangent(values), accumulate));
  }
  return result;
}

at::Tensor put_gradient_autograd(c10::DispatchKeySet keys, const at::Tensor& grad,
                                 const OptionalIndices& indices, c10::SymIntArrayRef sizes,
                                 bool accumulate) {
  History history("DetIndexPutBackwardBackward", put_gradient_backward, grad);
  at::Tensor result =
      below_autograd(put_gradient_operator(), keys, grad, indices, sizes, accumulate);
  if (history) {
    history.attach(result);
    save_put(history, indices, accumulate, grad.sym_sizes());
  }
  if (has_tangent(grad)) {
    set_tangent(result, put_gradient_operator().call(tangent(grad), indices, sizes, accumulate));
  }
  return result;
}

// Under vmap the batch becomes a last, sliced dim, which moves no other dim of the selection.
// Batched indices would, so they are taken one sample at a time: call(sample, its indices).
template <typename Call>
at::Tensor put_each_sample(const VmapLevel& level, const OptionalIndices& indices,
                           const Call& call) {
  std::vector<at::Tensor> results;
  for (int64_t sample = 0; sample < level.batch_size(); ++sample) {
    OptionalIndices sample_indices;
    for (size_t i = 0; i < indices.size(); ++i) {
      const std::optional<at::Tensor> index = indices.get(i);
      sample_indices.push_back(index ? std::optional(level.unwrap(*index)[sample]) : index);
    }
    results.push_back(call(sample, sample_indices));
  }
  return level.wrap(at::stack(results));
}

at::Tensor index_put_batched(const at::Tensor& self, const OptionalIndices& indices,
                             const at::Tensor& values, bool accumulate) {
  const VmapLevel level;
  const auto& op = index_put_operator();
  if (!level.any_batched(self, indices, values)) return op.call(self, indices, values, accumulate);
  const at::Tensor tables = level.unwrap(self);
  const at::Tensor updates = level.unwrap(values);
  if (level.any_batched(indices)) {
    return put_each_sample(level, indices, [&](int64_t sample, const OptionalIndices& own) {
      return op.call(tables[sample], own, updates[sample], accumulate);
    });
  }
  // Checked against one sample, since a surplus index would otherwise select along the batch dim.
  const IndexedDims checked(kIndexPut, self, indices);
  return level.wrap(
      op.call(tables.movedim(0, -1), indices, updates.movedim(0, -1), accumulate).movedim(-1, 0));
}

at::Tensor put_gradient_batched(const at::Tensor& grad, const OptionalIndices& indices,
                                c10::SymIntArrayRef sizes, bool accumulate) {
  const VmapLevel level;
  const auto& op = put_gradient_operator();
  if (!level.any_batched(grad, indices)) return op.call(grad, indices, sizes, accumulate);
  const at::Tensor grads = level.unwrap(grad);
  if (level.any_batched(indices)) {
    return put_each_sample(level, indices, [&](int64_t sample, const OptionalIndices& own) {
      return op.call(grads[sample], own, sizes, accumulate);
    });
  }
  c10::SymDimVector batch_sizes(sizes);
  batch_sizes.push_back(level.batch_size());
  return level.wrap(op.call(grads.movedim(0, -1), indices, batch_sizes, accumulate).movedim(-1, 0));
}

}  // namespace

at::Tensor index_put_out(const char* op, const at::Tensor& self, const OptionalIndices& indices,
                         const at::Tensor& values, bool accumulate, const at::Tensor& out) {
  IndexedDims dims(op, self, indices);
  check_storage(op, self, values);
  for (const auto& entry : dims.entries) check_storage(op, entry.index);
  // Unlike a scatter's, a new result keeps the layout of `self`.
  at::Tensor result = out.defined() ? output_for(op, self, out, {}) : at::empty_like(self);
  if (!accumulate && try_put_under_mask(result, self, dims, values)) return result;

  const bool is_host_scalar = values.is_cpu() && values.dim() == 0 && !self.is_cpu();
  const ScatterOptions options{op, accumulate ? ScatterReduce::Sum : ScatterReduce::Set};
  if (!is_host_scalar || values.dtype() != self.dtype()) {
    check_updates(options, self, "values", values);
  }
  at::assert_no_overlap(result, values);
  for (const auto& entry : dims.entries) at::assert_no_overlap(result, entry.index);
  dims.resolve_masks(self.device());
  if (!accumulate) {
    check_values_broadcast(op, values, dims.selected_sizes(self));
    if (try_assign_indexed(result, self, dims, values)) return result;
  }
  const at::Tensor updates =
      is_host_scalar ? at::full({}, values.item(), values.options().device(self.device())) : values;
  IndexPut{result, self, dims, updates, options}.run();
  return result;
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  using Key = c10::DispatchKey;
  m.def(
      "_index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_index_put_gradient(Tensor grad, Tensor?[] indices, SymInt[] sizes, bool accumulate) -> "
      "Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_index_put_at(Tensor self, int[] places, Tensor[] tensors, Tensor values, bool accumulate) "
      "-> Tensor",
      &index_put_at);
  for (const Key key : {Key::CPU, Key::CUDA}) {
    m.impl("_index_put", key, TORCH_FN(index_put_kernel));
    m.impl("_index_put_gradient", key, TORCH_FN(put_gradient_kernel));
  }
  m.impl("_index_put", Key::Meta, TORCH_FN(index_put_meta));
  m.impl("_index_put", Key::Autograd, TORCH_FN(index_put_autograd));
  m.impl("_index_put", Key::FuncTorchBatched, TORCH_FN(index_put_batched));
  m.impl("_index_put_gradient", Key::Meta, TORCH_FN(put_gradient_meta));
  m.impl("_index_put_gradient", Key::Autograd, TORCH_FN(put_gradient_autograd));
  m.impl("_index_put_gradient", Key::FuncTorchBatched, TORCH_FN(put_gradient_batched));
}

}  // namespace torchops::ops
