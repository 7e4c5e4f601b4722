// Counts what may still keep a patched program from repeating: PyTorch's non-deterministic
// operators that torchops does not cover, and operators of other libraries.
#include <ATen/record_function.h>

#include <array>
#include <map>
#include <mutex>

#include "ops/compat/interpose.h"
#include "ops/patch/patch.h"

namespace torchops::ops::patch {
namespace {

using Condition = bool (*)(c10::ArrayRef<c10::IValue> arguments);

struct Suspect {
  std::vector<const char*> names;  // every overload of each is watched
  Condition applies = nullptr;     // null: always
  bool on_cpu_too = false;
};

// From the documentation of torch.use_deterministic_algorithms and the kernels that consult it.
std::vector<Suspect> suspects() {
  return {
      {{"avg_pool3d_backward",
        "_adaptive_avg_pool2d_backward",
        "_adaptive_avg_pool3d_backward",
        "adaptive_avg_pool3d_backward",
        "adaptive_max_pool2d_backward",
        "adaptive_max_pool3d_backward",
        "max_pool3d_with_indices_backward",
        "fractional_max_pool2d_backward",
        "fractional_max_pool3d_backward",
        "upsample_linear1d_backward",
        "upsample_bilinear2d_backward",
        "upsample_bicubic2d_backward",
        "upsample_trilinear3d_backward",
        "_upsample_bilinear2d_aa_backward",
        "_upsample_bicubic2d_aa_backward",
        "reflection_pad1d_backward",
        "reflection_pad2d_backward",
        "reflection_pad3d_backward",
        "replication_pad1d_backward",
        "replication_pad2d_backward",
        "replication_pad3d_backward",
        "grid_sampler_2d_backward",
        "grid_sampler_3d_backward",
        "cudnn_grid_sampler_backward",
        "_ctc_loss_backward",
        "nll_loss2d_forward"}},
      {{"max_unpool2d", "max_unpool3d"}, nullptr, true},
      // Only the overloads with a dim return indices.
      {{"median", "nanmedian"}, [](auto arguments) { return arguments.size() > 2; }},
      {{"cumsum", "cumsum_"},
       [](auto arguments) {
         const at::Tensor& self = arguments[0].toTensor();
         return self.is_floating_point() || self.is_complex();
       }},
      {{"convolution_backward"},
       [](auto /*arguments*/) {
         return !at::globalContext().deterministicCuDNN() &&
                !at::globalContext().deterministicAlgorithms();
       }},
      {{"_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_efficient_attention_backward",
        "_scaled_dot_product_cudnn_attention_backward"},
       [](auto /*arguments*/) {
         return !at::globalContext().deterministicAlgorithms() ||
                at::globalContext().deterministicAlgorithmsWarnOnly();
       }},
  };
}

struct AuditState {
  std::mutex mutex;
  std::map<std::string, int64_t> nondeterministic, third_party;
  std::vector<c10::RegistrationHandleRAII> kernels;
  std::optional<at::CallbackHandle> observer;
};

AuditState& audit_state() {
  static auto* const state = new AuditState;  // outlives every operator call, as the patch does
  return *state;
}

void watch(const c10::OperatorHandle& op, c10::DispatchKey key, const char* name,
           Condition applies) {
  // Any other overload composes one that has a kernel, and is counted there.
  if (!op.hasKernelForDispatchKey(key)) return;
  audit_state().kernels.push_back(
      interpose(op, key,
                [name, applies, arity = op.schema().arguments().size()](
                    const c10::SafeKernelFunction& previous, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack) {
                  if (applies == nullptr || applies(torch::jit::last(stack, arity))) {
                    const std::scoped_lock lock(audit_state().mutex);
                    ++audit_state().nondeterministic[name];
                  }
                  previous.callBoxed(previous.opHandle(), keys, &stack);
                }));
}

std::unique_ptr<at::ObserverContext> observe_operator(const at::RecordFunction& call) {
  static constexpr std::array<std::string_view, 9> kKnown = {
      "aten::",      "detops::", "prims::", "profiler::",        "inductor::",
      "quantized::", "mkldnn::", "c10d::",  "_c10d_functional::"};
  const std::string_view name = call.name();
  const auto has_prefix = [name](std::string_view prefix) { return name.starts_with(prefix); };
  // Profiler ranges come this way too, but have no schema.
  if (std::ranges::none_of(kKnown, has_prefix) && call.operator_name()) {
    const std::scoped_lock lock(audit_state().mutex);
    ++audit_state().third_party[std::string(name)];
  }
  return nullptr;
}

void start_audit() {
  AuditState& state = audit_state();
  TORCH_CHECK(!state.observer, "torchops is already auditing this process");
  const std::vector<c10::OperatorName> all = c10::Dispatcher::singleton().getAllOpNames();
  for (const Suspect& suspect : suspects()) {
    for (const char* name : suspect.names) {
      const std::string qualified = c10::str("aten::", name);
      for (const c10::OperatorName& overload : all) {
        // The patch reports the calls of an overridden operator, as served or passed on.
        if (overload.name != qualified || is_overridden(overload)) continue;
        const auto op = c10::Dispatcher::singleton().findSchema(overload);
        if (!op) continue;
        watch(*op, c10::DispatchKey::CUDA, name, suspect.applies);
        if (suspect.on_cpu_too) watch(*op, c10::DispatchKey::CPU, name, suspect.applies);
      }
    }
  }
  state.observer = at::addGlobalCallback(
      at::RecordFunctionCallback(observe_operator).scopes({at::RecordScope::FUNCTION}));
}

using AuditCounts = c10::Dict<std::string, int64_t>;

AuditCounts take_counts(std::map<std::string, int64_t>& counts) {
  AuditCounts taken;
  for (const auto& [name, count] : std::exchange(counts, {})) taken.insert(name, count);
  return taken;
}

// The calls of non-deterministic operators, and of third-party ones.
std::tuple<AuditCounts, AuditCounts> finish_audit() {
  AuditState& state = audit_state();
  if (const auto observer = std::exchange(state.observer, {})) at::removeCallback(*observer);
  state.kernels.clear();
  const std::scoped_lock lock(state.mutex);
  return {take_counts(state.nondeterministic), take_counts(state.third_party)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_start_audit() -> ()", &start_audit);
  m.def("_finish_audit() -> (Dict(str, int), Dict(str, int))", &finish_audit);
}

}  // namespace torchops::ops::patch
