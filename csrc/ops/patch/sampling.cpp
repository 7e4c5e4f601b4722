// The overrides of the backward passes of grid_sample, and of torchvision's roi_align.
#include "ops/compat/interpose.h"
#include "ops/patch/patch.h"
#include "ops/runtime/cuda_call.h"
#include "ops/sample/grid_sample.h"
#include "ops/sample/roi_align.h"

namespace torchops::ops::patch {
namespace {

// (grad_output, input, grid, interpolation_mode, padding_mode, align_corners, output_mask)
template <int kDims>
GridSampleCall as_grid_sampler(const Call& call) {
  return {call.tensor(0),  call.tensor(1),  call.tensor(2),  kDims,
          call[3].toInt(), call[4].toInt(), call[5].toBool()};
}

// (self, grid, grad_output). cuDNN's sampler is bilinear, pads with zeros and aligns the corners.
GridSampleCall as_cudnn_sampler(const Call& call) {
  return {call.tensor(2), call.tensor(0), call.tensor(1), 2, 0, 0, true};
}

template <int kDims>
Results serve_grid_sampler(const Call& call) {
  const GridSampleCall sampler = as_grid_sampler<kDims>(call);
  const c10::List<bool> is_needed = call[6].toBoolList();
  // PyTorch always returns a gradient for the grid, and compiled code counts on its shape.
  return {is_needed[0] ? grid_sample_input_gradient(sampler) : at::Tensor(),
          is_needed[1] ? grid_sample_grid_gradient(sampler)
                       : at::zeros(sampler.grid.sizes(), sampler.grid.options())};
}

Results serve_cudnn_sampler(const Call& call) {
  const GridSampleCall sampler = as_cudnn_sampler(call);
  return {grid_sample_input_gradient(sampler), grid_sample_grid_gradient(sampler)};
}

template <auto kParse>
Override grid_sampler_override(const char* name, Results (*serve)(const Call&)) {
  return {
      name, {name}, serve, [](const Call& call) { return grid_sample_objection(kParse(call)); }};
}

const OverrideFamily kSamplingFamily(
    WhenStrict::PassOn,
    {grid_sampler_override<as_grid_sampler<2>>("grid_sampler_2d_backward", serve_grid_sampler<2>),
     grid_sampler_override<as_grid_sampler<3>>("grid_sampler_3d_backward", serve_grid_sampler<3>),
     grid_sampler_override<as_cudnn_sampler>("cudnn_grid_sampler_backward", serve_cudnn_sampler),
     // Only to be counted: its operator is not ATen's, and may be defined after the patch starts.
     {kRoiAlignOp, {}}});

void serve_roi_align(const c10::SafeKernelFunction& /*previous*/, c10::DispatchKeySet /*keys*/,
                     torch::jit::Stack& stack) {
  constexpr size_t kArity = 11;
  const c10::ArrayRef<c10::IValue> call = torch::jit::last(stack, kArity);
  at::Tensor result =
      roi_align_backward(call[0].toTensor(), call[1].toTensor(), call[2].toDouble(),
                         call[3].toInt(), call[4].toInt(), call[5].toInt(), call[6].toInt(),
                         call[7].toInt(), call[8].toInt(), call[9].toInt(), call[10].toBool());
  count_served(kRoiAlignOp);
  torch::jit::drop(stack, kArity);
  stack.emplace_back(std::move(result));
}

// Does nothing if torchvision was built without its kernels.
void configure_roi_align(bool active) {
  // Never destroyed: PyTorch may call an override while the process exits.
  static auto* const kernels = new std::vector<c10::RegistrationHandleRAII>;
  kernels->clear();
  const auto op = c10::Dispatcher::singleton().findSchema({"torchvision::_roi_align_backward", ""});
  if (!op || !active) return;
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    if (op->hasKernelForDispatchKey(key) && (kWithCuda || key == c10::DispatchKey::CPU)) {
      kernels->push_back(interpose(*op, key, serve_roi_align));
    }
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_configure_roi_align(bool active) -> ()", &configure_roi_align);
}

}  // namespace torchops::ops::patch
