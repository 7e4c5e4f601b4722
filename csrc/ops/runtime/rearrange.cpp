#include "ops/runtime/rearrange.h"

#include <ATen/TensorIterator.h>

#include "cuda/common/transpose.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/rearrange_thresholds.h"

namespace torchops::ops {
namespace {

// Empty unless the copy is a batch of transpositions that fill a good part of their tiles.
std::optional<cuda::TransposeProblem> as_transposition(const at::Tensor& out,
                                                       const at::Tensor& in) {
  const int64_t bytes = in.element_size();
  if (in.is_cpu() || in.numel() < thresholds::kRearrangeMinElements || bytes > 8 ||
      in.is_conj() != out.is_conj() || in.is_neg() != out.is_neg()) {
    return std::nullopt;
  }
  // The iterator merges dims and puts the output's fastest first.
  const at::TensorIterator dims =
      at::TensorIteratorConfig().add_output(out).add_const_input(in).build();
  const at::IntArrayRef sizes = dims.shape();
  const at::IntArrayRef out_steps = dims.strides(0);
  const at::IntArrayRef in_steps = dims.strides(1);
  const auto row = static_cast<size_t>(std::ranges::find(in_steps, bytes) - in_steps.begin());
  if (sizes.size() > 3 || row == 0 || row == sizes.size() || out_steps[0] != bytes ||
      std::min(sizes[0], sizes[row]) < thresholds::kTransposeMinSide) {
    return std::nullopt;
  }
  const bool is_batched = sizes.size() == 3;
  const size_t batch = 3 - row;
  return cuda::TransposeProblem{.dtype = dtype_of("copy", in.scalar_type()),
                                .in = in.const_data_ptr(),
                                .out = out.mutable_data_ptr(),
                                .batches = is_batched ? sizes[batch] : 1,
                                .rows = sizes[row],
                                .columns = sizes[0],
                                .in_batch_stride = is_batched ? in_steps[batch] / bytes : 0,
                                .in_column_stride = in_steps[0] / bytes,
                                .out_batch_stride = is_batched ? out_steps[batch] / bytes : 0,
                                .out_row_stride = out_steps[row] / bytes};
}

}  // namespace

at::Tensor rearrange(const at::Tensor& out, const at::Tensor& in) {
  const std::optional<cuda::TransposeProblem> problem = as_transposition(out, in);
  if (!problem) return out.copy_(in);
  const CudaCall call(in.device());
  if constexpr (kWithCuda) cuda::transpose(*problem, call.context());
  return out;
}

}  // namespace torchops::ops
