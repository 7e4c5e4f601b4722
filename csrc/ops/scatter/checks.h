// Argument checks and small shape helpers of the scatter family. Those down to check_scatter()
// accept symbolic sizes.
#pragma once

#include "ops/scatter/scatter.h"

namespace torchops::ops {

// A 0-d tensor scatters as a vector of one element.
inline int64_t scatter_rank(const at::Tensor& tensor) { return std::max<int64_t>(tensor.dim(), 1); }

inline c10::SymInt scatter_size(const at::Tensor& tensor, int64_t dim) {
  return tensor.dim() == 0 ? c10::SymInt(1) : tensor.sym_size(dim);
}

inline bool is_known_empty(const at::Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0));
}

// The inverse of parse_scatter_reduce().
const char* name_of(ScatterReduce reduce);

int64_t wrap_scatter_dim(const char* op, int64_t dim, const at::Tensor& self);

void check_index_dtype(const char* op, const at::Tensor& index);

void check_same_device(const char* op, const at::Tensor& self, const char* name,
                       const at::Tensor& other);

// `updates` has the dtype and device of `self`, and the reduction exists for that dtype.
void check_updates(const ScatterOptions& options, const at::Tensor& self, const char* name,
                   const at::Tensor& updates);

// The index has the rank of `tensor`, and is no larger along any dim but `free_dim`.
void check_index_fits(const char* op, const at::Tensor& index, const char* name,
                      const at::Tensor& tensor, std::optional<int64_t> free_dim);

// Everything that torch.scatter_add checks. Returns the wrapped dim.
int64_t check_scatter(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                      const at::Tensor& src, const ScatterOptions& options);

// Whether two elements may share memory, as in a view from unfold(). PyTorch's own check sees only
// strides of 0.
bool may_overlap_itself(const at::Tensor& tensor);

// A new contiguous tensor like `self`, or else `out`, refused if it overlaps itself, or one of
// `inputs` in a way that PyTorch refuses.
at::Tensor output_for(const char* op, const at::Tensor& self, const at::Tensor& out,
                      std::initializer_list<std::reference_wrapper<const at::Tensor>> inputs);

// A non-empty tensor with its expanded dims narrowed to 1.
at::Tensor stored_part(const at::Tensor& tensor);

// `input`, or a copy if writing `out` might change it. PyTorch lets overlap between strided
// tensors pass, and a result must not depend on the order of the writes.
c10::MaybeOwned<at::Tensor> apart_from(const at::Tensor& out, const at::Tensor& input);

}  // namespace torchops::ops
