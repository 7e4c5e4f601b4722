#include "ops/assign/assign.h"

#include <ATen/Dispatch_v2.h>

#include "cpu/assign/assign.h"
#include "cpu/common/runtime.h"
#include "cuda/assign/plan.h"
#include "ops/assign/fold.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/int_arrays.h"
#include "ops/runtime/routing.h"
#include "ops/scatter/checks.h"

namespace torchops::ops {
namespace {

bool has_plain_elements(const at::Tensor& tensor) {
  return tensor.numel() > 0 && !tensor.is_conj() && !tensor.is_neg();
}

bool is_assignable(const at::Tensor& out) {
  return (out.is_cuda() || out.is_cpu()) && out.dim() > 0 && has_plain_elements(out);
}

// The stride of `tensor` along the dim that is `from_end` before the end of a shape to which it
// broadcasts.
int64_t broadcast_stride(const at::Tensor& tensor, int64_t from_end) {
  const int64_t d = tensor.dim() - from_end;
  return d < 0 || tensor.sizes()[d] == 1 ? 0 : tensor.strides()[d];
}

// Collects the operands of one call. Those that writing `out` might change are copied first, so
// strides must come from the tensors that it returns.
class Assignment {
 public:
  Assignment(const char* op, const at::Tensor& out, bool wraps_negative) : out_(&out) {
    problem_.op = op;
    problem_.dtype = dtype_of(op, out.scalar_type());
    problem_.wraps_negative = wraps_negative;
    // A copy-on-write tensor gets its own memory here, before any pointer is compared or kept.
    problem_.target = static_cast<char*>(out.mutable_data_ptr());
  }

  const at::Tensor& add_index(int64_t dim, const at::Tensor& index) {
    const int k = problem_.index_count++;
    const at::Tensor& kept = *(indices_.at(k) = apart_from(*out_, index));
    problem_.indices[k].values = int_array(kept);
    problem_.indices[k].slots = out_->sizes()[dim];
    problem_.indices[k].target_stride = out_->sizes()[dim] == 1 ? 0 : out_->strides()[dim];
    return kept;
  }

  const at::Tensor& set_source(const at::Tensor& source) {
    source_ = apart_from(*out_, source);
    problem_.source = static_cast<const char*>(source_->const_data_ptr());
    return *source_;
  }

  // One element, in host memory.
  void set_value(const void* element) {
    std::array<char, AssignProblem::kMaxUnitBytes> bytes{};
    const auto size = static_cast<size_t>(size_of(problem_.dtype));
    for (size_t at = 0; at < bytes.size(); at += size) std::memcpy(&bytes.at(at), element, size);
    std::memcpy(problem_.value, bytes.data(), bytes.size());
  }

  bool run(const at::Tensor& self, const AssignedDims& dims) {
    problem_.in_place = self.const_data_ptr() == problem_.target &&
                        self.strides() == out_->strides() && has_plain_elements(self);
    if (!fold_assignment(dims, problem_)) return false;
    return out_->is_cpu() ? run_on_cpu(self, independent_slices(dims)) : run_on_cuda(self);
  }

 private:
  bool run_on_cpu(const at::Tensor& self, int64_t slices) {
    const auto plan = cpu::plan_assign(problem_, slices, cpu::thread_count(), forced_strategy());
    if (!plan) return false;
    if (explain_only(plan->summary)) return true;
    if (const auto fault = cpu::check_indices(problem_)) raise_index_error(*fault);
    if (!problem_.in_place) out_->copy_(*apart_from(*out_, self));
    cpu::assign(problem_, *plan);
    return true;
  }

  bool run_on_cuda([[maybe_unused]] const at::Tensor& self) {
    CudaCall call(out_->device());
    if constexpr (kWithCuda) {
      const auto plan = plan_assign(problem_, call.context().limits, forced_strategy());
      if (!plan) return false;
      if (explain_only(plan->summary)) return true;
      void* scratch = nullptr;
      try {
        scratch = call.scratch(plan->summary.scratch_bytes);
      } catch (const c10::OutOfMemoryError&) {
        return false;
      }
      if (!problem_.in_place) out_->copy_(*apart_from(*out_, self));
      cuda::assign(problem_, *plan, scratch, call.context());
      call.finish();
    }
    return true;
  }

  const at::Tensor* out_;
  std::array<c10::MaybeOwned<at::Tensor>, AssignProblem::kMaxIndices> indices_;
  c10::MaybeOwned<at::Tensor> source_;
  AssignProblem problem_;
};

// Of a scatter, without the source's strides.
AssignedDims scattered_dims(const at::Tensor& out, int64_t dim, const at::Tensor& index) {
  AssignedDims dims;
  for (int64_t d = 0; d < index.dim(); ++d) {
    dims.push_back({index.sizes()[d], d == dim ? 0 : out.strides()[d], 0, {index.strides()[d]}});
  }
  return dims;
}

}  // namespace

bool try_assign_elements(const char* op, const at::Tensor& out, const at::Tensor& self, int64_t dim,
                         const at::Tensor& index, const at::Tensor& src) {
  if (!is_assignable(out) || !has_plain_elements(index) || !has_plain_elements(src)) return false;
  Assignment assignment(op, out, /*wraps_negative=*/false);
  AssignedDims dims = scattered_dims(out, dim, assignment.add_index(dim, index));
  const at::IntArrayRef strides = assignment.set_source(src).strides();
  for (size_t d = 0; d < std::min(dims.size(), strides.size()); ++d) {
    dims[d].source_stride = strides[d];
  }
  return assignment.run(self, dims);
}

bool try_assign_value(const char* op, const at::Tensor& out, const at::Tensor& self, int64_t dim,
                      const at::Tensor& index, const at::Scalar& value) {
  if (!is_assignable(out) || !has_plain_elements(index)) return false;
  Assignment assignment(op, out, /*wraps_negative=*/false);
  AT_DISPATCH_V2(out.scalar_type(), "scatter", AT_WRAP([&] {
                   const auto element = value.to<scalar_t>();
                   assignment.set_value(&element);
                 }),
                 AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                 at::kBool, at::kHalf, at::kBFloat16, at::kComplexHalf);
  return assignment.run(self, scattered_dims(out, dim, assignment.add_index(dim, index)));
}

bool try_assign_indexed(const at::Tensor& out, const at::Tensor& self, const IndexedDims& indexed,
                        const at::Tensor& values) {
  const auto& entries = indexed.entries;
  if (!is_assignable(out) || !has_plain_elements(values) ||
      entries.size() > AssignProblem::kMaxIndices ||
      !std::ranges::all_of(entries, has_plain_elements, &IndexedDims::Entry::index)) {
    return false;
  }
  Assignment assignment(indexed.op, out, /*wraps_negative=*/true);
  int64_t rank = 0;
  for (const auto& entry : entries) rank = std::max(rank, entry.index.dim());
  AssignedDims broadcast(rank);
  for (size_t k = 0; k < entries.size(); ++k) {
    const at::Tensor& index = assignment.add_index(entries[k].dim, entries[k].index);
    for (int64_t from_end = 1; from_end <= index.dim(); ++from_end) {
      AssignedDim& dim = broadcast[rank - from_end];
      dim.size = std::max(dim.size, index.sizes()[index.dim() - from_end]);
      dim.index_strides.at(k) = broadcast_stride(index, from_end);
    }
  }
  AssignedDims dims;
  for (int64_t d = 0; d < out.dim(); ++d) {
    if (!indexed.contains(d)) dims.push_back({out.sizes()[d], out.strides()[d]});
  }
  dims.insert(dims.begin() + indexed.sliced_dims_before(), broadcast.begin(), broadcast.end());

  if (values.is_cpu() && values.numel() == 1) {
    assignment.set_value(values.const_data_ptr());
  } else {
    const at::Tensor& source = assignment.set_source(values);
    for (int64_t d = 0; d < std::ssize(dims); ++d) {
      dims[d].source_stride = broadcast_stride(source, std::ssize(dims) - d);
    }
  }
  return assignment.run(self, dims);
}

}  // namespace torchops::ops
