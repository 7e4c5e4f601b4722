// The override of ctc_loss's backward pass. The forward pass repeats, and stays PyTorch's.
#include "cpu/loss/loss.h"
#include "cuda/loss/loss.h"
#include "ops/patch/patch.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops::patch {
namespace {

constexpr const char* kCtcOp = "ctc_loss";

struct CtcArguments {
  explicit CtcArguments(const Call& call)
      : grad(call.tensor(0)),
        log_probs(call.tensor(1)),
        targets(call.tensor(2)),
        input_lengths(call[3].toIntVector()),
        target_lengths(call[4].toIntVector()),
        loss(call.tensor(5)),
        log_alpha(call.tensor(6)),
        blank(call[7].toInt()),
        zero_infinity(call[8].toBool()) {}

  // Whether the forward pass could have made these.
  bool is_valid() const {
    const at::ScalarType type = log_probs.scalar_type();
    if ((type != at::kFloat && type != at::kDouble) || log_probs.dim() != 3 ||
        log_probs.numel() == 0 || log_alpha.dim() != 3) {
      return false;
    }
    const int64_t batch = log_probs.size(1);
    for (const at::Tensor* other : {&grad, &loss, &log_alpha}) {
      if (other->scalar_type() != type || other->device() != log_probs.device()) return false;
    }
    if (grad.numel() != batch || loss.numel() != batch || std::ssize(input_lengths) != batch ||
        std::ssize(target_lengths) != batch || log_alpha.size(0) != batch ||
        log_alpha.size(1) != log_probs.size(0) || blank < 0 || blank >= log_probs.size(2)) {
      return false;
    }
    const auto [shortest, longest] = std::ranges::minmax(target_lengths);
    if (shortest < 0 || longest >= ceil_div(log_alpha.size(2), 2)) return false;
    return std::ranges::max(input_lengths) <= log_probs.size(0) &&
           at::isIntegralType(targets.scalar_type(), /*includeBool=*/false) &&
           (targets.dim() == 2 ? targets.size(0) == batch && targets.size(1) >= longest
                               : targets.numel() >= c10::sum_integers(target_lengths));
  }

  // As CtcProblem::lengths, for contiguous targets.
  at::Tensor lengths() const {
    std::vector<int64_t> rows = input_lengths;
    rows.insert(rows.end(), target_lengths.begin(), target_lengths.end());
    int64_t start = 0;
    for (const int64_t length : target_lengths) {
      rows.push_back(start);
      start += targets.dim() == 2 ? targets.size(1) : length;
    }
    return at::tensor(rows).to(log_probs.device(), /*non_blocking=*/true);
  }

  const at::Tensor &grad, &log_probs, &targets;
  std::vector<int64_t> input_lengths, target_lengths;
  const at::Tensor &loss, &log_alpha;
  int64_t blank;
  bool zero_infinity;
};

// As in PyTorch, the gradient is that of the logits: a class's probability less its posterior.
Results serve_ctc_backward(const Call& call) {
  const CtcArguments given(call);
  const at::Tensor& log_probs = given.log_probs;
  const at::Device device = log_probs.device();
  const at::ScalarType type = log_probs.scalar_type();
  const int64_t times = log_probs.size(0);
  const int64_t batch = log_probs.size(1);
  const int64_t states = given.log_alpha.size(2);

  const at::Tensor targets = given.targets.to(device, at::kLong).contiguous();
  const at::Tensor lengths = given.lengths();
  const at::Tensor grad = given.grad.contiguous();
  const at::Tensor loss = given.loss.contiguous();
  const at::Tensor log_alpha = given.log_alpha.contiguous();
  const at::Tensor classes = allocate_tensor({batch, states}, at::kLong, device);
  const at::Tensor terms = allocate_tensor({times, batch, states}, type, device);
  const at::Tensor scale = allocate_tensor({batch, 1}, type, device);
  const at::Tensor has_no_gradient = allocate_tensor({times, batch, 1}, at::kBool, device);
  const at::Tensor log_beta = allocate_tensor({batch, 2, states}, type, device);
  const CtcProblem problem{.dtype = dtype_of(kCtcOp, type),
                           .batch = batch,
                           .times = times,
                           .classes = log_probs.size(2),
                           .states = states,
                           .blank = given.blank,
                           .zero_infinity = given.zero_infinity,
                           .log_probs = log_probs.const_data_ptr(),
                           .time_stride = log_probs.stride(0),
                           .batch_stride = log_probs.stride(1),
                           .class_stride = log_probs.stride(2),
                           .targets = targets.const_data_ptr<int64_t>(),
                           .lengths = lengths.const_data_ptr<int64_t>(),
                           .grad_loss = grad.const_data_ptr(),
                           .loss = loss.const_data_ptr(),
                           .log_alpha = log_alpha.const_data_ptr(),
                           .state_classes = classes.mutable_data_ptr<int64_t>(),
                           .negated_posteriors = terms.mutable_data_ptr(),
                           .scale = scale.mutable_data_ptr(),
                           .has_no_gradient = has_no_gradient.mutable_data_ptr<bool>(),
                           .log_beta = log_beta.mutable_data_ptr()};
  if (device.is_cpu()) {
    cpu::ctc_posteriors(problem);
  } else {
    const CudaCall cuda_call(device);
    if constexpr (kWithCuda) cuda::ctc_posteriors(problem, cuda_call.context());
  }
  at::Tensor result = allocate_tensor(log_probs.sizes(), type, device);
  at::exp_out(result, log_probs);
  scatter_out(result, 2, classes.expand(terms.sizes()), terms, {kCtcOp}, result);
  return {result.mul_(scale).masked_fill_(has_no_gradient, 0)};
}

// The overload that takes its lengths as tensors calls this one.
const OverrideFamily kCtcFamily(
    WhenStrict::PassOn,
    {{"ctc_loss_backward", {"_ctc_loss_backward"}, serve_ctc_backward, [](const Call& call) {
        return CtcArguments(call).is_valid() ? nullptr : "invalid arguments";
      }}});

}  // namespace
}  // namespace torchops::ops::patch
