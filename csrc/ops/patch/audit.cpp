// Counts what a program ran: the calls that the patch served and passed on, PyTorch's operators
// that may not repeat or that round as they sum, and operators of other libraries.
//
// It starts before the patch and stays beneath it, so it never sees a call that the patch serves.
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <mutex>

#include "ops/compat/call_site.h"
#include "ops/compat/interpose.h"
#include "ops/patch/patch.h"
#include "ops/patch/tally.h"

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
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        "_scaled_dot_product_efficient_attention_backward",
        "_scaled_dot_product_cudnn_attention_backward"},
       [](auto /*arguments*/) {
         return !at::globalContext().deterministicAlgorithms() ||
                at::globalContext().deterministicAlgorithmsWarnOnly();
       }},
  };
}

// They repeat on one machine, but their order of summation depends on the device and the library.
std::vector<const char*> rounding_sums() {
  return {"mm",
          "addmm",
          "_addmm_activation",
          "bmm",
          "baddbmm",
          "addbmm",
          "addmv",
          "dot",
          "vdot",
          "_scaled_mm",
          "_grouped_mm",
          "convolution",
          "convolution_backward",
          "native_layer_norm",
          "native_layer_norm_backward",
          "native_group_norm",
          "native_group_norm_backward",
          "native_batch_norm",
          "native_batch_norm_backward",
          "_native_batch_norm_legit",
          "cudnn_batch_norm",
          "cudnn_batch_norm_backward",
          "_fused_rms_norm",
          "_fused_rms_norm_backward",
          "_softmax",
          "_softmax_backward_data",
          "_log_softmax",
          "_log_softmax_backward_data",
          "nll_loss_forward",
          "linalg_vector_norm",
          "_foreach_norm",
          "var",
          "std",
          "var_mean",
          "std_mean",
          "cumsum",
          "trace",
          "_cdist_forward",
          "_cudnn_rnn",
          "mkldnn_rnn_layer",
          "_scaled_dot_product_flash_attention",
          "_scaled_dot_product_flash_attention_for_cpu",
          "_scaled_dot_product_efficient_attention",
          "_scaled_dot_product_cudnn_attention"};
}

bool has_float_subject(c10::ArrayRef<c10::IValue> arguments) {
  return !arguments[0].isTensor() ||
         !at::isIntegralType(arguments[0].toTensor().scalar_type(), true);
}

// A watched kernel is running on this thread. The calls that it makes are not the user's.
thread_local bool inside_watched_kernel = false;

struct Watch {
  const char* section;
  Condition applies;
};

void watch(const c10::OperatorHandle& op, c10::DispatchKey key, std::vector<Watch> watches) {
  // Any other overload composes one that has a kernel, and is counted there.
  const bool serves_all_devices =
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
      op.schema().overload_name().empty();
  if (!op.hasKernelForDispatchKey(key) && !serves_all_devices) return;
  // Never removed: the patch keeps these as the kernels that it displaced.
  static auto* const kernels = new std::vector<c10::RegistrationHandleRAII>;
  kernels->push_back(interpose(
      op, key,
      [watches = std::move(watches), name = op.schema().name().substr(sizeof("aten::") - 1),
       arity = op.schema().arguments().size()](const c10::SafeKernelFunction& previous,
                                               c10::DispatchKeySet keys, torch::jit::Stack& stack) {
        const bool nested = std::exchange(inside_watched_kernel, true);
        const auto restore = c10::make_scope_exit([nested] { inside_watched_kernel = nested; });
        for (const auto& [section, applies] : watches) {
          if (!nested && (applies == nullptr || applies(torch::jit::last(stack, arity)))) {
            tally(section, name);
          }
        }
        previous.callBoxed(previous.opHandle(), keys, &stack);
      }));
}

void watch_pytorch_kernels(c10::DispatchKey key) {
  std::unordered_map<std::string, std::vector<Watch>> watches;
  for (const Suspect& suspect : suspects()) {
    const bool varies_here = key == c10::DispatchKey::CUDA || suspect.on_cpu_too;
    for (const char* name : suspect.names) {
      watches[c10::str("aten::", name)].push_back(
          {varies_here ? "varies" : "varies on CUDA", suspect.applies});
    }
  }
  for (const char* name : rounding_sums()) {
    watches[c10::str("aten::", name)].push_back({"rounds", has_float_subject});
  }
  for (const c10::OperatorName& overload : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto found = watches.find(overload.name);
    if (found == watches.end()) continue;
    if (const auto op = c10::Dispatcher::singleton().findSchema(overload)) {
      watch(*op, key, found->second);
    }
  }
}

std::unique_ptr<at::ObserverContext> count_third_party(const at::RecordFunction& call) {
  static constexpr std::array<std::string_view, 9> kKnown = {
      "aten::",      "detops::", "prims::", "profiler::",        "inductor::",
      "quantized::", "mkldnn::", "c10d::",  "_c10d_functional::"};
  const std::string_view name = call.name();
  const auto has_prefix = [name](std::string_view prefix) { return name.starts_with(prefix); };
  // Profiler ranges come this way too, but have no schema.
  if (std::ranges::none_of(kKnown, has_prefix) && call.operator_name()) tally("third party", name);
  return nullptr;
}

// Only an entry's first call needs a site, so a long run stops paying for them.
void remember_early_forward_sites(const at::RecordFunction& /*call*/,
                                  at::ObserverContext* /*none*/) {
  static std::atomic<int> remaining{100'000};
  if (remaining.load(std::memory_order_relaxed) <= 0 || !has_new_autograd_nodes()) return;
  --remaining;
  remember_forward_site(current_call_site());
}

// The audit lasts as long as the process. Calling this again only changes the file.
void start_audit(const std::string& path) {
  open_tally(path);
  static std::once_flag started;
  std::call_once(started, [] {
    watch_pytorch_kernels(c10::DispatchKey::CPU);
    watch_pytorch_kernels(c10::DispatchKey::CUDA);
    set_count_listener(
        [](bool served, std::string_view entry) { tally(served ? "served" : "passed", entry); });
    at::addGlobalCallback(
        at::RecordFunctionCallback(count_third_party, remember_early_forward_sites)
            .scopes({at::RecordScope::FUNCTION}));
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) { m.def("_start_audit(str path) -> ()", &start_audit); }

}  // namespace torchops::ops::patch
