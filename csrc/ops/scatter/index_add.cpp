// index_add, index_reduce and index_copy: scatters whose index is a vector, expanded over slices.
#include "ops/compat/autograd.h"
#include "ops/compat/plain_tensor.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/storage_checks.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/from_tensors.h"
#include "ops/scatter/rescale.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

// Returns the wrapped dim.
int64_t check_slice_scatter(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                            const at::Tensor& source, const ScatterOptions& options) {
  const char* op = options.op;
  dim = wrap_scatter_dim(op, dim, self);
  TORCH_CHECK_INDEX(index.dim() <= 1, op, "(): index must be a vector, but has shape ",
                    index.sym_sizes());
  check_index_dtype(op, index);
  check_same_device(op, self, "index", index);
  check_updates(options, self, "source", source);
  const auto mismatch = [&] {
    return c10::str(op, "(): source of shape ", source.sym_sizes(), " must match self of shape ",
                    self.sym_sizes(), " apart from dim ", dim);
  };
  // Only index_copy lets a scalar stand for a vector of one.
  TORCH_CHECK(options.reduce == ScatterReduce::Set ? scatter_rank(source) == scatter_rank(self)
                                                   : source.dim() == self.dim(),
              mismatch());
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (d != dim) TORCH_SYM_CHECK(source.sym_size(d).sym_eq(self.sym_size(d)), mismatch());
  }
  TORCH_SYM_CHECK(index.sym_numel().sym_eq(scatter_size(source, dim)), op, "(): index has ",
                  index.sym_numel(), " elements but source has ", scatter_size(source, dim),
                  " along dim ", dim);
  if (is_known_empty(source) && !is_known_empty(index)) {
    // No kernel would read the index of empty slices, and a bad one must not pass silently.
    // The leading ones make an error name the caller's dim.
    c10::SymDimVector slots(dim + 1, 1), updates(dim + 1, 1);
    slots[dim] = self.sym_size(dim);
    updates[dim] = index.sym_numel();
    take(op, at::zeros({}, index.options()).expand_symint(slots), dim, index.view_symint(updates));
  }
  return dim;
}

at::Tensor expanded_over_slices(const at::Tensor& index, int64_t dim, const at::Tensor& source) {
  if (source.dim() <= 1) return index;
  c10::SymDimVector along_dim(source.dim(), 1);
  along_dim[dim] = index.sym_numel();
  return index.view_symint(along_dim).expand_symint(source.sym_sizes());
}

// The same below autograd, in one view, since each costs a small call a microsecond.
at::Tensor restrided_over_slices(const at::Tensor& index, int64_t dim, const at::Tensor& source) {
  if (source.dim() <= 1) return index;
  at::DimVector strides(source.dim(), 0);
  strides[dim] = index.dim() == 0 ? 1 : index.stride(0);
  return index.as_strided(source.sizes(), strides);
}

at::Tensor scatter_slices_out(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                              const at::Tensor& source, const at::Scalar& alpha,
                              const ScatterOptions& options, const at::Tensor& out) {
  dim = check_slice_scatter(self, dim, index, source, options);
  at::Tensor result = output_for(options.op, self, out, {index, source});
  scatter_into_shared(result, self, dim, restrided_over_slices(index, dim, source), source, options,
                      {.alpha = is_unit_alpha(options.op, source, alpha) ? nullptr : &alpha});
  return result;
}

std::vector<at::Tensor> scaled_index_add_backward(const at::Tensor& grad, const Saved& saved) {
  const char* op = "scatter_backward";
  if (!saved.needs_gradient[1]) return {grad, at::Tensor()};
  const at::Tensor& index = saved.tensors[0];
  const int64_t dim = saved.constant(0);
  const at::Scalar alpha = c10::complex<double>(saved_double(saved, 1), -saved_double(saved, 3));
  // Scaling and taking commute, so the smaller tensor is scaled.
  return {grad, grad.sym_numel() < index.sym_numel()
                    ? take(op, times_alpha(op, grad, alpha), dim, index)
                    : times_alpha(op, take(op, grad, dim, index), alpha)};
}

// The kernels can apply alpha without storing the terms, but only to tensors that they can read.
bool should_scale_in_kernel(const at::Tensor& self, const at::Tensor& index,
                            const at::Tensor& source, const at::Scalar& alpha) {
  return alpha.toComplexDouble() != 1.0 && are_plain_tensors({self, index, source}) &&
         !has_tangent(self, source) && source.numel() * source.element_size() > max_piece_bytes();
}

at::Tensor scaled_index_add(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                            const at::Tensor& source, const at::Scalar& alpha,
                            const ScatterOptions& options) {
  check_storage(options.op, self, index, source);
  History history("ScaledIndexAddBackward", scaled_index_add_backward, self, source);
  at::Tensor result;
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    result = scatter_slices_out(self, dim, index, source, alpha, options, {});
  }
  if (history) {
    history.attach(result);
    history.save(expanded_over_slices(index, dim, source));
    history.save_numbers({dim});
    save_double(history, alpha.toComplexDouble().real());
    save_double(history, alpha.toComplexDouble().imag());
  }
  return result;
}

at::Tensor scatter_slices(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                          const at::Tensor& source, const at::Scalar& alpha,
                          const ScatterOptions& options) {
  dim = check_slice_scatter(self, dim, index, source, options);
  if (should_scale_in_kernel(self, index, source, alpha)) {
    return scaled_index_add(self, dim, index, source, alpha, options);
  }
  return scatter(self, dim, expanded_over_slices(index, dim, source),
                 times_alpha(options.op, source, alpha), options);
}

at::Tensor index_add_composite(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                               const at::Tensor& source, const at::Scalar& alpha) {
  return scatter_slices(self, dim, index, source, alpha, {.op = "index_add"});
}

at::Tensor index_reduce_composite(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                                  const at::Tensor& source, std::string_view reduce,
                                  bool include_self) {
  const char* op = "index_reduce";
  TORCH_CHECK(reduce == "prod" || reduce == "mean" || reduce == "amax" || reduce == "amin", op,
              "(): reduce must be one of prod, mean, amax or amin, but got \"", reduce, "\"");
  return scatter_slices(self, dim, index, source, 1,
                        {op, parse_scatter_reduce(op, reduce), include_self});
}

}  // namespace

at::Tensor index_scatter_out(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                             const at::Tensor& source, const ScatterOptions& options,
                             const at::Tensor& out) {
  return scatter_slices_out(self, dim, index, source, 1, options, out);
}

at::Tensor index_scatter_onto_zeros(int64_t rows, const at::Tensor& index, const at::Tensor& source,
                                    const ScatterOptions& options) {
  check_storage(options.op, index, source);
  at::DimVector sizes(source.sizes());
  sizes[0] = rows;
  at::Tensor out = allocate_tensor(sizes, source.scalar_type(), source.device());
  const bool is_contiguous = source.is_contiguous();
  if (source.numel() == 0 || rows == 0 || (!is_contiguous && source.dim() > 1)) {
    return index_scatter_out(out.zero_(), 0, index, source, options, out);
  }
  const int64_t width = source.numel() / source.size(0);
  run_scatter({.op = options.op,
               .dtype = dtype_of(options.op, source.scalar_type()),
               .reduce = options.reduce,
               .include_self = options.include_self,
               .width = width,
               .index = flat_index(index, index.numel(), rows),
               .groups = {},
               .src = {const_cast<void*>(source.const_data_ptr()),
                       is_contiguous ? width : source.stride(0), 1},
               .self = {},
               .out = {out.mutable_data_ptr(), width, 1},
               .source_rows = {}},
              source.device());
  return out;
}

at::Tensor index_add_out(const char* op, const at::Tensor& self, int64_t dim,
                         const at::Tensor& index, const at::Tensor& source, const at::Scalar& alpha,
                         const at::Tensor& out) {
  return scatter_slices_out(self, dim, index, source, alpha, {.op = op}, out);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_index_add(Tensor self, int dim, Tensor index, Tensor source, Scalar alpha=1) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def(
      "_index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, "
      "bool include_self=True) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  // With the second key, vmap batches the operators that these call instead of looping over
  // samples.
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    m.impl("_index_add", key, TORCH_FN(index_add_composite));
    m.impl("_index_reduce", key, TORCH_FN(index_reduce_composite));
  }
}

}  // namespace torchops::ops
