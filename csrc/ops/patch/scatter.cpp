// Overrides of scatter, index_add, index_reduce, index_copy, index_put and put.
#include "ops/scatter/scatter.h"
#include "ops/assign/assign.h"
#include "ops/compat/autograd.h"
#include "ops/compat/structured_checks.h"
#include "ops/scatter/by_address.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/strided.h"

namespace torchops::ops::patch {
namespace {

// These all begin (self, dim, index, source, ...).
template <typename Meta, typename Source, typename... Rest>
void check_scatter_as(const Call& call, const Source& source, const Rest&... rest) {
  check_as<Meta>(call, call.tensor(0), call[1].toInt(), call.tensor(2), source, rest...);
}

// With nothing to reduce, PyTorch does not ask whether the type has the reduction.
ScatterOptions unless_empty(const Call& call, const ScatterOptions& options) {
  const bool is_idle = call.tensor(2).numel() == 0 && options.reduce != ScatterReduce::Set;
  return is_idle ? ScatterOptions{options.op} : options;
}

Results scatter_elements(const Call& call, const at::Tensor& src, const ScatterOptions& options) {
  return {scatter_out(call.tensor(0), call[1].toInt(), call.tensor(2), src,
                      unless_empty(call, options), call.out())};
}

Results scatter_slices(const Call& call, const ScatterOptions& options) {
  return {index_scatter_out(call.tensor(0), call[1].toInt(), call.tensor(2), call.tensor(3),
                            unless_empty(call, options), call.out())};
}

// PyTorch's derivatives take src to have the index's shape, and raise or broadcast where it is
// larger. Narrowed beforehand, the rest of it gets a gradient of zero.
void narrow_src_to_index(std::span<c10::IValue> arguments) {
  const at::Tensor& index = arguments[2].toTensor();
  at::Tensor src = arguments[3].toTensor();
  if (src.layout() != at::kStrided || !(needs_history(src) || has_tangent(src))) return;
  if (is_known_empty(index)) {
    arguments[3] = src.reshape(-1).narrow(0, 0, 0).view_symint(index.sym_sizes());
    return;
  }
  if (scatter_rank(index) != scatter_rank(src)) return;
  for (int64_t d = 0; d < src.dim(); ++d) {
    const c10::SymInt size = scatter_size(index, d);
    if (TORCH_GUARD_OR_FALSE(size.sym_lt(src.sym_size(d)))) src = src.narrow_symint(d, 0, size);
  }
  arguments[3] = std::move(src);
}

// Unlike scalar_tensor, fill_ refuses a value that the type cannot hold, as PyTorch's scatters do.
// It skips that check for one element on the CPU.
at::Tensor checked_scalar(const at::Scalar& value, at::TensorOptions options) {
  return at::full({2}, value, options)[0];
}

at::Tensor value_as_source(const Call& call) {
  const at::Tensor& index = call.tensor(2);
  // PyTorch converts the value only if there is somewhere to put it.
  const at::Scalar value = index.numel() > 0 ? call[3].toScalar() : 0;
  return checked_scalar(value, call.tensor(0).options()).expand(index.sizes());
}

// The names that scatter's own `reduce` takes; the checks have refused any other.
ScatterOptions add_or_multiply(std::string_view name) {
  return {"scatter", name == "add" ? ScatterReduce::Sum : ScatterReduce::Prod};
}

Results serve_scatter(const Call& call) {
  check_scatter_as<at::meta::structured_scatter_src>(call, call.tensor(3));
  return scatter_elements(call, call.tensor(3), {"scatter", ScatterReduce::Set});
}

Results serve_scatter_value(const Call& call) {
  check_scatter_as<at::meta::structured_scatter_value>(call, call[3].toScalar());
  const ScatterOptions options{"scatter", ScatterReduce::Set};
  const at::Tensor& self = call.tensor(0);
  const at::Tensor& index = call.tensor(2);
  if (index.device() != self.device()) {
    return scatter_elements(call, value_as_source(call), options);
  }
  const at::Tensor out = output_for(options.op, self, call.out(), {index});
  const int64_t dim = wrap_scatter_dim(options.op, call[1].toInt(), self);
  if (try_assign_value(options.op, out, self, dim, index, call[3].toScalar())) return {out};
  return {scatter_out(self, dim, index, value_as_source(call), options, out)};
}

Results serve_scatter_with_reduce(const Call& call) {
  const std::string_view reduce = call[4].toStringView();
  check_scatter_as<at::meta::structured_scatter_reduce>(call, call.tensor(3), reduce);
  return scatter_elements(call, call.tensor(3), add_or_multiply(reduce));
}

Results serve_scatter_value_with_reduce(const Call& call) {
  const std::string_view reduce = call[4].toStringView();
  check_scatter_as<at::meta::structured_scatter_value_reduce>(call, call[3].toScalar(), reduce);
  return scatter_elements(call, value_as_source(call), add_or_multiply(reduce));
}

Results serve_scatter_add(const Call& call) {
  check_scatter_as<at::meta::structured_scatter_add>(call, call.tensor(3));
  return scatter_elements(call, call.tensor(3), {"scatter_add"});
}

Results serve_scatter_reduce(const Call& call) {
  const std::string_view reduce = call[4].toStringView();
  const bool include_self = call[5].toBool();
  check_scatter_as<at::meta::structured_scatter_reduce_two>(call, call.tensor(3), reduce,
                                                            include_self);
  return scatter_elements(call, call.tensor(3),
                          {"scatter_reduce", parse_aten_reduce(reduce), include_self});
}

Results serve_index_add(const Call& call) {
  // PyTorch converts alpha only if there is something to add.
  const at::Scalar alpha = call.tensor(3).numel() > 0 ? call[4].toScalar() : 1;
  check_scatter_as<at::meta::structured_index_add>(call, call.tensor(3), alpha);
  if (alpha.toComplexDouble() != 1.0) {
    checked_scalar(alpha, call.tensor(0).scalar_type());
  }
  return {index_add_out("index_add", call.tensor(0), call[1].toInt(), call.tensor(2),
                        call.tensor(3), alpha, call.out())};
}

Results serve_index_reduce(const Call& call) {
  const std::string_view reduce = call[4].toStringView();
  const bool include_self = call[5].toBool();
  check_scatter_as<at::meta::structured_index_reduce>(call, call.tensor(3), reduce, include_self);
  return scatter_slices(call, {"index_reduce", parse_aten_reduce(reduce), include_self});
}

Results serve_index_copy(const Call& call) {
  check_scatter_as<at::meta::structured_index_copy>(call, call.tensor(3));
  return scatter_slices(call, {"index_copy", ScatterReduce::Set});
}

// TorchScript passes a Tensor[] where the schema says Tensor?[].
OptionalIndices optional_indices(const c10::IValue& list) {
  if (list.isOptionalTensorList()) return list.toOptionalTensorList();
  OptionalIndices indices;
  for (const c10::IValue& index : list.toListRef()) {
    indices.push_back(index.toOptional<at::Tensor>());
  }
  return indices;
}

Results serve_index_put(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const OptionalIndices indices = optional_indices(call[1]);
  at::Tensor values = call.tensor(2);
  // PyTorch casts a value only if it is on the CPU, where it can refuse one that would overflow.
  if (!values.is_cpu() && values.scalar_type() != self.scalar_type()) {
    check_updates({.op = "index_put"}, self, "values", values);
  }
  if (self.is_cpu() && !values.is_cpu() && values.dim() == 0) values = values.cpu();
  return {index_put_out("index_put", self, indices, values, call[3].toBool(), self)};
}

bool indexes_no_dim(const c10::IValue& index) {
  return index.isNone() || !index.toTensor().defined() ||
         (index.toTensor().dim() == 0 && is_mask(index.toTensor()));
}

const char* objection_to_index_put(const Call& call) {
  // PyTorch raises for this on the CPU, but not on CUDA.
  if (call[3].toBool() && std::ranges::all_of(call[1].toListRef(), indexes_no_dim)) {
    return "only 0-d masks";
  }
  // PyTorch only warns of such a target, and which update wins there is undefined.
  const bool overlaps = at::has_internal_overlap(call.tensor(0)) == at::MemOverlap::Yes;
  return overlaps ? "expanded target" : nullptr;
}

Results serve_put(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const at::Tensor& index = call.tensor(1);
  const at::Tensor& source = call.tensor(2);
  TORCH_CHECK(index.scalar_type() == at::kLong,
              "put_(): Expected a long tensor for index, but got ", index.scalar_type());
  TORCH_CHECK(self.scalar_type() == source.scalar_type(),
              "put_(): self and source expected to have the same dtype, but got ",
              self.scalar_type(), " and ", source.scalar_type());
  check_same_device("put_", {self, index, source});
  TORCH_CHECK_INDEX(source.numel() == index.numel(),
                    "put_(): Expected source and index to have the same number of elements, but "
                    "got source.numel() = ",
                    source.numel(), ", index.numel() = ", index.numel());
  TORCH_CHECK_INDEX(self.numel() > 0 || index.numel() == 0,
                    "put_(): Tried to put elements into an empty tensor");
  at::assert_no_internal_overlap(self);
  at::assert_no_overlap(self, index);
  at::assert_no_overlap(self, source);
  if (index.numel() == 0) return {self};

  if (!self.is_contiguous() || !index.is_contiguous() || !source.is_contiguous()) {
    self.mutable_data_ptr();
    const auto positions = apart_from(self, index);
    const auto terms = apart_from(self, source);
    const ScatterReduce reduce = call[3].toBool() ? ScatterReduce::Sum : ScatterReduce::Set;
    if (const MaybeStrided scatter = strided_put(self, *positions, *terms, {"put", reduce})) {
      scatter_by_address(*scatter, self.device());
      return {self};
    }
  }
  const at::Tensor dense = self.contiguous();
  const at::Tensor flat = dense.view(-1);
  index_put_out("put", flat, OptionalIndices({index.reshape(-1)}), source.reshape(-1),
                call[3].toBool(), flat);
  return {dense};
}

std::vector<Override> scatter_overrides() {
  std::vector<Override> overrides = {
      {"scatter", {"scatter.src", "scatter_.src", "scatter.src_out"}, serve_scatter},
      {"scatter", {"scatter.value", "scatter_.value", "scatter.value_out"}, serve_scatter_value},
      {"scatter",
       {"scatter.reduce", "scatter_.reduce", "scatter.reduce_out"},
       serve_scatter_with_reduce},
      {"scatter",
       {"scatter.value_reduce", "scatter_.value_reduce", "scatter.value_reduce_out"},
       serve_scatter_value_with_reduce},
      {"scatter_add", {"scatter_add", "scatter_add_", "scatter_add.out"}, serve_scatter_add},
      {"scatter_reduce",
       {"scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"},
       serve_scatter_reduce},
      {"index_add", {"index_add", "index_add_", "index_add.out"}, serve_index_add},
      {"index_reduce", {"index_reduce", "index_reduce_", "index_reduce.out"}, serve_index_reduce},
      {"index_copy", {"index_copy", "index_copy_", "index_copy.out"}, serve_index_copy},
      // Every other form of these two is composed from the one in place.
      {"index_put", {"_index_put_impl_"}, serve_index_put, objection_to_index_put},
      {"put", {"put_"}, serve_put},
  };
  for (Override& rule : overrides) {
    rule.has_index_errors = true;
    const bool has_src_gradient = rule.serve == serve_scatter || rule.serve == serve_scatter_add ||
                                  rule.serve == serve_scatter_reduce;
    if (has_src_gradient) rule.before_autograd = narrow_src_to_index;
  }
  return overrides;
}

const OverrideFamily kScatterFamily(WhenStrict::Raise, scatter_overrides());

}  // namespace

ScatterReduce parse_aten_reduce(std::string_view name) {
  if (name == "sum") return ScatterReduce::Sum;
  if (name == "mean") return ScatterReduce::Mean;
  if (name == "prod") return ScatterReduce::Prod;
  if (name == "amax" || name == "max") return ScatterReduce::Amax;
  TORCH_CHECK(name == "amin" || name == "min",
              "reduce argument must be either sum, prod, mean, amax or amin, got ", name);
  return ScatterReduce::Amin;
}

}  // namespace torchops::ops::patch
