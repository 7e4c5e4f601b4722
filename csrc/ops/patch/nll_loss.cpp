// Overrides of nll_loss and nll_loss2d, forward and backward, and so of cross_entropy.
#include "cpu/loss/loss.h"
#include "cuda/loss/loss.h"
#include "ops/patch/patch.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/index_error.h"

namespace torchops::ops::patch {
namespace {

// (self, target, weight?, reduction, ignore_index), from the argument `first` on.
struct NllArguments {
  NllArguments(const Call& call, size_t first)
      : scores(call.tensor(first)),
        labels(call.tensor(first + 1)),
        weights(call.optional_tensor(first + 2)),
        reduction(call[first + 3].toInt()),
        ignored(call[first + 4].toInt()) {}

  int64_t class_dim() const { return scores.dim() == 1 ? 0 : 1; }

  // As in PyTorch, the loss of one unbatched sample is a sum.
  bool is_per_sample() const { return reduction == at::Reduction::None && scores.dim() > 1; }

  bool is_like_scores(const at::Tensor& other) const {
    return other.device() == scores.device() && other.scalar_type() == scores.scalar_type();
  }

  bool is_valid(bool has_pixels) const {
    if (!scores.is_floating_point() || reduction < 0 || reduction >= at::Reduction::END ||
        (has_pixels ? scores.dim() != 4 : scores.dim() != 1 && scores.dim() != 2)) {
      return false;
    }
    at::DimVector samples(scores.sizes());
    samples.erase(samples.begin() + class_dim());
    const bool is_one_sample = scores.dim() == 1 && labels.dim() == 1 && labels.numel() == 1;
    return (is_one_sample || labels.sizes() == at::IntArrayRef(samples)) &&
           labels.device() == scores.device() &&
           (labels.scalar_type() == at::kLong || labels.scalar_type() == at::kByte) &&
           (!weights.defined() || (is_like_scores(weights) && weights.dim() <= 1 &&
                                   weights.numel() == scores.size(class_dim())));
  }

  // With the strides of `layout`, whose rows of pixels fold into one. Makes the labels and the
  // weights contiguous.
  NllProblem problem(const at::Tensor& layout) {
    if (labels.scalar_type() != at::kLong) labels = labels.to(at::kLong);
    labels = labels.contiguous();
    if (weights.defined()) weights = weights.contiguous();
    const bool has_pixels = layout.dim() == 4;
    const int64_t pixels = has_pixels ? layout.size(2) * layout.size(3) : 1;
    const bool is_mean = reduction == at::Reduction::Mean;
    return {.op = "nll_loss",
            .dtype = dtype_of("nll_loss", scores.scalar_type()),
            .reduction = is_per_sample() ? LossReduction::None
                         : is_mean       ? LossReduction::Mean
                                         : LossReduction::Sum,
            .samples = labels.numel(),
            .classes = layout.size(class_dim()),
            .pixels = pixels,
            .ignored = ignored,
            .by_pixels = Divisor(pixels),
            .labels = labels.const_data_ptr<int64_t>(),
            .weights = weights.defined() ? weights.const_data_ptr() : nullptr,
            .batch_stride = layout.stride(0),
            .class_stride = layout.stride(class_dim()),
            .pixel_stride = has_pixels ? layout.stride(layout.size(3) == 1 ? 2 : 3) : 0};
  }

  at::Tensor scores, labels, weights;
  int64_t reduction, ignored;
};

enum class NllPass : uint8_t { Sum, WriteSamples };

void run_nll(NllPass pass, const NllProblem& problem, at::Device device) {
  if (pass == NllPass::WriteSamples && problem.samples == 0) return;
  if (device.is_cpu()) {
    const auto fault =
        pass == NllPass::Sum ? cpu::sum_nll(problem) : cpu::write_nll_samples(problem);
    if (fault) raise_index_error(*fault);
    return;
  }
  CudaCall call(device);
  if constexpr (kWithCuda) {
    if (pass == NllPass::Sum) {
      const int64_t bytes = cuda::nll_scratch_bytes(problem, call.context());
      cuda::sum_nll(problem, call.scratch(bytes), call.context());
    } else {
      cuda::write_nll_samples(problem, call.context());
    }
    call.finish();
  }
}

Results serve_nll_forward(const Call& call) {
  NllArguments given(call, 0);
  at::Tensor scores = given.scores;
  if (scores.dim() == 4 && scores.size(2) > 1 && scores.size(3) > 1 &&
      scores.stride(2) != scores.size(3) * scores.stride(3)) {
    scores = scores.contiguous();
  }
  const at::IntArrayRef sizes = given.is_per_sample() ? given.labels.sizes() : at::IntArrayRef();
  at::Tensor loss = allocate_tensor(sizes, scores.scalar_type(), scores.device());
  at::Tensor total_weight = allocate_tensor({}, scores.scalar_type(), scores.device());
  if (loss.numel() == 0) total_weight.zero_();
  NllProblem problem = given.problem(scores);
  problem.scores = scores.const_data_ptr();
  problem.loss = loss.mutable_data_ptr();
  problem.total_weight = total_weight.mutable_data_ptr();
  run_nll(given.is_per_sample() ? NllPass::WriteSamples : NllPass::Sum, problem, scores.device());
  return {std::move(loss), std::move(total_weight)};
}

// A count that float32 or float64 holds exactly need not be made again.
bool saved_total_is_exact(const NllProblem& problem) {
  return problem.weights == nullptr && size_of(problem.dtype) >= 4 && problem.samples <= 1 << 24;
}

// (grad_output, self, target, weight?, reduction, ignore_index, total_weight)
Results serve_nll_backward(const Call& call) {
  NllArguments given(call, 1);
  const at::Device device = given.scores.device();
  at::Tensor grad_scores = at::zeros(given.scores.sizes(), given.scores.options());
  NllProblem problem = given.problem(grad_scores);
  at::Tensor wide_total;
  if (problem.reduction == LossReduction::Mean && !saved_total_is_exact(problem)) {
    wide_total = allocate_tensor({}, at::kDouble, device);
    problem.wide_total_weight = wide_total.mutable_data_ptr<double>();
    run_nll(NllPass::Sum, problem, device);
  }
  const at::Tensor grad_loss = given.is_per_sample() ? call.tensor(0).reshape(-1) : call.tensor(0);
  problem.total_weight = const_cast<void*>(call.tensor(6).const_data_ptr());
  problem.grad_loss = grad_loss.const_data_ptr();
  problem.grad_loss_stride = given.is_per_sample() ? grad_loss.stride(0) : 0;
  problem.grad_scores = grad_scores.mutable_data_ptr();
  run_nll(NllPass::WriteSamples, problem, device);
  return {std::move(grad_scores)};
}

// PyTorch raises for these, in its own words.
constexpr const char* kInvalidNll = "invalid arguments";

template <bool kHasPixels>
const char* objection_to_nll_forward(const Call& call) {
  return NllArguments(call, 0).is_valid(kHasPixels) ? nullptr : kInvalidNll;
}

template <bool kHasPixels>
const char* objection_to_nll_backward(const Call& call) {
  const NllArguments given(call, 1);
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor& total_weight = call.tensor(6);
  const bool is_valid =
      given.is_valid(kHasPixels) && given.is_like_scores(grad) &&
      given.is_like_scores(total_weight) && total_weight.numel() == 1 &&
      (given.is_per_sample() ? grad.sizes() == given.labels.sizes() : grad.numel() == 1);
  return is_valid ? nullptr : kInvalidNll;
}

std::vector<Override> nll_overrides() {
  std::vector<Override> overrides = {{"nll_loss",
                                      {"nll_loss_forward", "nll_loss_forward.output"},
                                      serve_nll_forward,
                                      objection_to_nll_forward<false>},
                                     {"nll_loss2d",
                                      {"nll_loss2d_forward", "nll_loss2d_forward.output"},
                                      serve_nll_forward,
                                      objection_to_nll_forward<true>},
                                     {"nll_loss_backward",
                                      {"nll_loss_backward", "nll_loss_backward.grad_input"},
                                      serve_nll_backward,
                                      objection_to_nll_backward<false>},
                                     {"nll_loss2d_backward",
                                      {"nll_loss2d_backward", "nll_loss2d_backward.grad_input"},
                                      serve_nll_backward,
                                      objection_to_nll_backward<true>}};
  for (Override& rule : overrides) rule.has_index_errors = true;
  return overrides;
}

const OverrideFamily kNllFamily(WhenStrict::PassOn, nll_overrides());

}  // namespace
}  // namespace torchops::ops::patch
