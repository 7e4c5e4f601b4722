// Installs the overrides, decides which calls they serve, and counts both kinds.
#include "ops/patch/patch.h"

#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/scatter/checks.h"

namespace torchops::ops::patch {
namespace {

using torch::jit::Stack;

struct CoveredOperator {
  explicit CoveredOperator(Override given) : rule(std::move(given)) {}

  Override rule;
  std::atomic<int64_t> served{0};
};

struct PatchState {
  PatchState() {
    operators.emplace_back(Override{kFusedGather, {}});
    for (const auto family : {scatter_overrides, reduce_overrides, count_overrides,
                              embedding_overrides, sparse_overrides}) {
      for (Override& rule : family()) operators.emplace_back(std::move(rule));
    }
    operators.emplace_back(segment_override());
    operators.emplace_back(randperm_override());
  }

  std::deque<CoveredOperator> operators;  // randperm is the last
  std::atomic<bool> strict{false};

  std::mutex mutex;  // for the members below
  std::vector<c10::RegistrationHandleRAII> kernels, randperm_kernels;
  std::map<std::string, int64_t> passed;
};

PatchState& patch_state() {
  // Never destroyed: PyTorch may call an override while the process exits.
  static auto* const state = new PatchState;
  return *state;
}

// True inside an override, whose own ATen calls are not the user's.
thread_local bool serving = false;

void record_passed(const CoveredOperator& covered, std::string_view reason) {
  PatchState& state = patch_state();
  TORCH_CHECK(!state.strict, "torchops.patch(strict=True) cannot serve ", covered.rule.name, " (",
              reason, "). Without strict=True the call goes to PyTorch.");
  const std::scoped_lock lock(state.mutex);
  ++state.passed[c10::str(covered.rule.name, " (", reason, ")")];
}

template <typename Tensor>
bool is_named(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) {  // Newer PyTorch has no named tensors.
    return tensor.has_names();
  } else {
    return false;
  }
}

// The override of one overload on one device.
class Server {
 public:
  Server(CoveredOperator& covered, const c10::FunctionSchema& schema, bool on_cpu)
      : covered_(&covered), arity_(schema.arguments().size()), on_cpu_(on_cpu) {
    for (size_t i = arity_; i-- > 0;) {
      if (!schema.is_mutable({c10::SchemaArgType::input, i})) continue;
      first_target_ = i;
      ++targets_;
    }
  }

  void operator()(const c10::SafeKernelFunction& previous, c10::DispatchKeySet keys,
                  Stack& stack) const {
    const Call call(torch::jit::last(stack, arity_), first_target_, targets_);
    const at::Tensor& subject = call[0].isTensor() ? call.tensor(0) : *call.target();
    if (const char* reason = objection(call, subject)) {
      record_passed(*covered_, reason);
      previous.callBoxed(previous.opHandle(), keys, &stack);
      return;
    }

    const bool nested = std::exchange(serving, true);
    const auto restore = c10::make_scope_exit([nested] { serving = nested; });
    Results results;
    try {
      results = covered_->rule.serve(call);
    } catch (const c10::IndexError& error) {
      if (on_cpu_ && covered_->rule.has_index_errors) {
        reword(nested ? "" : error.msg(), previous, keys, stack);
      }
      throw;
    }
    for (size_t i = 0; i < targets_; ++i) deliver(results[i], *call.target(i));
    if (!nested) covered_->served.fetch_add(1, std::memory_order_relaxed);
    torch::jit::drop(stack, arity_);
    for (at::Tensor& result : results) stack.emplace_back(std::move(result));
  }

 private:
  const char* objection(const Call& call, const at::Tensor& subject) const {
    if (!on_cpu_ && !kWithCuda) return "torchops was built without CUDA";
    if (!find_dtype(subject.scalar_type())) return c10::toString(subject.scalar_type());
    if (is_named(subject)) return "named tensor";
    if (targets_ > 0 && may_overlap_itself(*call.target())) return "target overlaps itself";
    return covered_->rule.objection == nullptr ? nullptr : covered_->rule.objection(call);
  }

  void deliver(at::Tensor& result, const at::Tensor& target) const {
    if (result.is_same(target)) return;
    TORCH_CHECK(first_target_ > 0 || result.sizes() == target.sizes(), covered_->rule.name,
                ": a result of shape ", result.sizes(),
                " cannot be written in place to self of shape ", target.sizes());
    prepare_out(target, result.sizes(), result.options());
    target.copy_(result);
    result = target;
  }

  // The type and wording of PyTorch's error vary with the operator, layout and version, so let it
  // fail on the same arguments. It writes to a stand-in, and the real target stays unchanged.
  void reword(const std::string& detail, const c10::SafeKernelFunction& previous,
              c10::DispatchKeySet keys, const Stack& stack) const {
    Stack copy = torch::jit::last(stack, arity_).vec();
    if (targets_ > 0) {
      const at::Tensor target = copy[first_target_].toTensor();
      copy[first_target_] = at::empty_strided(target.sizes(), target.strides(), target.options());
    }
    try {
      previous.callBoxed(previous.opHandle(), keys, &copy);
    } catch (c10::Error& theirs) {
      if (!detail.empty() && detail != theirs.msg()) theirs.add_context(detail);
      throw;
    }
  }

  CoveredOperator* covered_;
  size_t arity_, first_target_ = 0, targets_ = 0;
  bool on_cpu_;
};

void install_overrides(CoveredOperator& covered,
                       std::vector<c10::RegistrationHandleRAII>& handles) {
  using c10::BackendComponent;
  using c10::DispatchKey;
  const c10::DispatchKeySet backends =
      c10::getRuntimeDispatchKeySet(DispatchKey::CompositeExplicitAutograd) |
      c10::DispatchKeySet(DispatchKey::NestedTensor);
  for (const char* overload : covered.rule.overloads) {
    const std::optional<c10::OperatorHandle> op = find_aten_operator(overload);
    TORCH_CHECK(op, "torchops.patch(): this PyTorch has no operator aten::", overload);
    for (const DispatchKey key : backends) {
      const BackendComponent device = c10::toBackendComponent(key);
      const DispatchKey layout = c10::toFunctionalityKey(key);
      const bool is_sparse = layout == DispatchKey::Sparse || layout == DispatchKey::SparseCsr;
      // A backend without a kernel of its own composes other operators, and is counted there.
      if (!op->hasKernelForDispatchKey(key) || device == BackendComponent::MetaBit ||
          (covered.rule.sparse && !is_sparse)) {
        continue;
      }
      const bool on_cpu = device == BackendComponent::CPUBit;
      if ((on_cpu || device == BackendComponent::CUDABit) &&
          (covered.rule.sparse || layout == DispatchKey::Dense)) {
        handles.push_back(interpose(*op, key, Server(covered, op->schema(), on_cpu)));
        continue;
      }
      handles.push_back(interpose(
          *op, key,
          [&covered, reason = c10::str(key, " tensor")](const c10::SafeKernelFunction& previous,
                                                        c10::DispatchKeySet keys, Stack& stack) {
            record_passed(covered, reason);
            previous.callBoxed(previous.opHandle(), keys, &stack);
          }));
    }
  }
}

void configure_patch(bool active, bool strict, bool randperm) {
  PatchState& state = patch_state();
  const std::scoped_lock lock(state.mutex);
  state.strict = strict;
  if (!active) {
    state.kernels.clear();
  } else if (state.kernels.empty()) {
    std::vector<c10::RegistrationHandleRAII> handles;  // all or none
    for (size_t i = 0; i + 1 < state.operators.size(); ++i) {
      install_overrides(state.operators[i], handles);
    }
    state.kernels = std::move(handles);
  }
  if (!randperm) {
    state.randperm_kernels.clear();
  } else if (state.randperm_kernels.empty()) {
    install_overrides(state.operators.back(), state.randperm_kernels);
  }
}

using Counts = c10::Dict<std::string, int64_t>;

// Calls served and calls passed on since the process started.
std::tuple<Counts, Counts> patch_counts() {
  PatchState& state = patch_state();
  Counts served;
  Counts passed;
  for (const CoveredOperator& covered : state.operators) {
    const int64_t earlier = served.contains(covered.rule.name) ? served.at(covered.rule.name) : 0;
    served.insert_or_assign(covered.rule.name, earlier + covered.served);
  }
  const std::scoped_lock lock(state.mutex);
  for (const auto& [name, count] : state.passed) passed.insert(name, count);
  return {served, passed};
}

}  // namespace

void count_served(std::string_view name) {
  auto& operators = patch_state().operators;
  const auto covered = std::ranges::find_if(
      operators, [name](const CoveredOperator& each) { return each.rule.name == name; });
  TORCH_CHECK(covered != operators.end(), "torchops.patch() does not cover ", name);
  covered->served.fetch_add(1, std::memory_order_relaxed);
}

void check_same_device(const char* op, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || tensor.device() == tensors[0].device(),
                "Expected all tensors to be on the same device, but ", op, " got ",
                tensors[0].device(), " and ", tensor.device());
  }
}

void prepare_out(const at::Tensor& out, at::IntArrayRef sizes, at::TensorOptions options) {
  TORCH_CHECK(options.dtype() == out.dtype(), "Expected out tensor to have dtype ", options.dtype(),
              ", but got ", out.dtype(), " instead");
  TORCH_CHECK(options.device() == out.device(), "Expected out tensor to have device ",
              options.device(), ", but got ", out.device(), " instead");
  at::native::resize_output(out, sizes);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_configure_patch(bool active, bool strict, bool randperm) -> ()", &configure_patch);
  m.def("_patch_counts() -> (Dict(str, int), Dict(str, int))", &patch_counts);
}

}  // namespace torchops::ops::patch
