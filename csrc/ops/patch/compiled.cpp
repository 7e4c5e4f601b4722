// The operators that Inductor's generated code calls under the patch. Each has the bits of the ATen
// operators that it stands for, and is counted as served. A compiled step is mostly bound by the
// host, so they do without the boxing, checks and fills that a call through ATen would cost.
#include "ops/grouping/row_sums.h"
#include "ops/patch/patch.h"
#include "ops/reduce/reduce.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops::patch {
namespace {

// The name in reports of a gather and a scatter that were served as one. It overrides no operator.
constexpr const char* kFusedGather = "gather_add";
const OverrideFamily kFusedGatherFamily(WhenStrict::Raise, {{kFusedGather, {}}});

at::Tensor wrapped_index(const char* op, const at::Tensor& index, bool wraps, int64_t size) {
  check_index_dtype(op, index);
  return wraps ? index.add(index.lt(0), size) : index;
}

// A gather that feeds a scatter: self.index_add(0, index, weights[:, None] × table[rows]). Without
// `self` it starts from `zero_rows` rows of zeros. `wrap_*` allow negative values.
at::Tensor gather_add(const std::optional<at::Tensor>& self, int64_t zero_rows,
                      const at::Tensor& index, bool wrap_index, const at::Tensor& table,
                      const at::Tensor& rows, bool wrap_rows,
                      const std::optional<at::Tensor>& weights) {
  constexpr const char* kOp = "index_add";
  const at::Tensor start = self.value_or(at::Tensor());
  const int64_t slots = self ? start.size(0) : zero_rows;
  RowTerms terms;
  terms.count = index.numel();
  terms.slots = slots;
  if (weights) terms.weights = weights->contiguous();
  check_same_device(kOp, {table, start, index, rows, terms.weights});
  TORCH_CHECK(
      table.dim() == 2 && table.is_floating_point() && index.dim() == 1 &&
          rows.sizes() == index.sizes() &&
          (!self ||
           (start.sizes().equals({slots, table.size(1)}) && start.dtype() == table.dtype())) &&
          (!weights || (weights->sizes() == index.sizes() && weights->dtype() == table.dtype())),
      "_gather_add(): the arguments' shapes or types do not match");
  terms.keys = wrapped_index(kOp, index, wrap_index, slots);
  terms.source_rows = wrapped_index(kOp, rows, wrap_rows, table.size(0)).contiguous();
  at::Tensor sums = check_and_reduce_terms("index_select", table, std::move(terms), {kOp}, start);
  count_served(kFusedGather);
  return sums;
}

at::Tensor gather_add_meta(const std::optional<at::Tensor>& self, c10::SymInt zero_rows,
                           const at::Tensor& /*index*/, bool /*wrap_index*/,
                           const at::Tensor& table, const at::Tensor& /*rows*/, bool /*wrap_rows*/,
                           const std::optional<at::Tensor>& /*weights*/) {
  return at::empty_symint({self ? self->sym_size(0) : std::move(zero_rows), table.sym_size(1)},
                          table.options());
}

// `op` is the ATen operator that this call of index_scatter_onto_zeros stands for.
at::Tensor scatter_onto_zeros(int64_t rows, const at::Tensor& index, const at::Tensor& src,
                              std::string_view op, std::string_view reduce, bool include_self) {
  const ScatterOptions options{static_name(op), parse_aten_reduce(reduce), include_self};
  check_index_dtype(options.op, index);
  check_same_device(options.op, {src, index});
  TORCH_CHECK(src.is_floating_point() && src.dim() > 0 && index.sizes().equals({src.size(0)}),
              "_scatter_onto_zeros(): the arguments' shapes or types do not match");
  at::Tensor out = index_scatter_onto_zeros(rows, index, src, options);
  count_served(op);
  return out;
}

at::Tensor scatter_onto_zeros_meta(c10::SymInt rows, const at::Tensor& /*index*/,
                                   const at::Tensor& src, std::string_view /*op*/,
                                   std::string_view /*reduce*/, bool /*include_self*/) {
  c10::SymDimVector sizes(src.sym_sizes());
  sizes[0] = std::move(rows);
  return at::empty_symint(sizes, src.options());
}

// `op` is sum or mean.
at::Tensor served_reduction(const at::Tensor& self, at::IntArrayRef dims, std::string_view op,
                            bool keepdim, std::optional<at::ScalarType> dtype) {
  at::Tensor result = reduce_axis(self, dims, parse_reduce_axis_name(op), keepdim, dtype);
  count_served(op);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  using enum c10::DispatchKey;
  m.def(
      "_gather_add(Tensor? self, SymInt zero_rows, Tensor index, bool wrap_index, Tensor table, "
      "Tensor rows, bool wrap_rows, Tensor? weights) -> Tensor");
  m.def(
      "_scatter_onto_zeros(SymInt rows, Tensor index, Tensor src, str op, str reduce, "
      "bool include_self) -> Tensor");
  m.def(
      "_served_reduction(Tensor self, int[] dims, str op, bool keepdim, ScalarType? dtype) "
      "-> Tensor");
  for (const auto device : {CPU, CUDA}) {
    m.impl("_gather_add", device, TORCH_FN(gather_add));
    m.impl("_scatter_onto_zeros", device, TORCH_FN(scatter_onto_zeros));
    m.impl("_served_reduction", device, TORCH_FN(served_reduction));
  }
  m.impl("_gather_add", Meta, TORCH_FN(gather_add_meta));
  m.impl("_scatter_onto_zeros", Meta, TORCH_FN(scatter_onto_zeros_meta));
  // Generated code has been differentiated already, and the default for Autograd boxes the call.
  for (const char* name : {"_gather_add", "_scatter_onto_zeros", "_served_reduction"}) {
    m.impl(name, Autograd, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace torchops::ops::patch
