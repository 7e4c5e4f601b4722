// Installs the overrides, decides which calls they serve, and counts both kinds.
#include "ops/patch/patch.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "ops/compat/interpose.h"
#include "ops/compat/out_tensor.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/storage_checks.h"
#include "ops/scatter/checks.h"

namespace torchops::ops::patch {
namespace {

using torch::jit::Stack;

struct CoveredOperator {
  Override rule;
  WhenStrict when_strict;
  std::atomic<int64_t>* served;  // shared by the overrides of one name
};

struct PatchState {
  // Entries are added to these two only while the extension loads.
  std::deque<CoveredOperator> operators;
  std::map<std::string_view, std::atomic<int64_t>> served;

  std::atomic<bool> strict{false};
  std::atomic<CountListener> listener{nullptr};

  std::mutex mutex;  // for the members below
  std::vector<c10::RegistrationHandleRAII> kernels, randperm_kernels;
  std::map<std::string, int64_t> passed;
};

PatchState& patch_state() {
  // Never destroyed: PyTorch may call an override while the process exits.
  static auto* const state = new PatchState;
  return *state;
}

// The outermost override that this thread is running. The ATen calls it makes are not the user's.
thread_local const CoveredOperator* serving = nullptr;

void tell_count_listener(bool served, std::string_view entry) {
  if (const CountListener listener = patch_state().listener) listener(served, entry);
}

void record_served(std::atomic<int64_t>& count, std::string_view name) {
  count.fetch_add(1, std::memory_order_relaxed);
  tell_count_listener(/*served=*/true, name);
}

void record_passed(const CoveredOperator& covered, std::string_view reason) {
  PatchState& state = patch_state();
  // A call made by an override that never raises for strict=True must not raise either.
  const bool may_raise = covered.when_strict == WhenStrict::Raise &&
                         (serving == nullptr || serving->when_strict == WhenStrict::Raise);
  TORCH_CHECK(!(state.strict && may_raise), "torchops.patch(strict=True) cannot serve ",
              covered.rule.name, " (", reason, "). Without strict=True the call goes to PyTorch.");
  const std::string entry = c10::str(covered.rule.name, " (", reason, ")");
  tell_count_listener(/*served=*/false, entry);
  const std::scoped_lock lock(state.mutex);
  ++state.passed[entry];
}

// The override of one overload on one device.
class Server {
 public:
  Server(const CoveredOperator& covered, const c10::FunctionSchema& schema, bool on_cpu)
      : covered_(&covered),
        arity_(schema.arguments().size()),
        on_cpu_(on_cpu),
        is_backward_(schema.name().ends_with("backward")),
        returns_list_(!schema.returns().empty() &&
                      schema.returns()[0].type()->kind() == c10::TypeKind::ListType) {
    for (size_t i = arity_; i-- > 0;) {
      if (!schema.is_mutable({c10::SchemaArgType::input, i})) continue;
      first_target_ = i;
      ++targets_;
    }
  }

  void operator()(const c10::SafeKernelFunction& previous, c10::DispatchKeySet keys,
                  Stack& stack) const {
    const Call call(torch::jit::last(stack, arity_), first_target_, targets_);
    const bool is_freed = any_lacks_storage(torch::jit::last(stack, arity_));
    // A backward operator may be given a saved tensor for its shape alone, and then PyTorch's
    // works.
    if (is_freed && !is_backward_) raise_missing_storage(covered_->rule.name);
    if (const char* reason = is_freed ? "freed storage" : objection(call, subject_of(call))) {
      record_passed(*covered_, reason);
      previous.callBoxed(previous.opHandle(), keys, &stack);
      return;
    }

    const CoveredOperator* const outer = serving;
    const bool nested = outer != nullptr;
    if (!nested) serving = covered_;
    const auto restore = c10::make_scope_exit([outer] { serving = outer; });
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
    if (!nested) record_served(*covered_->served, covered_->rule.name);
    torch::jit::drop(stack, arity_);
    if (returns_list_) {
      stack.emplace_back(c10::List<at::Tensor>(at::TensorList(results)));
      return;
    }
    for (at::Tensor& result : results) stack.emplace_back(std::move(result));
  }

 private:
  // The tensor whose type decides whether there is a kernel. A call that reaches a backend has one.
  static const at::Tensor& subject_of(const Call& call) {
    if (call[0].isTensor()) return call.tensor(0);
    return call[0].isTensorList() ? call[0].toListRef()[0].toTensor() : *call.target();
  }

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
  // fail on the same arguments. It writes to a temporary, so the real target stays unchanged.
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

  const CoveredOperator* covered_;
  size_t arity_, first_target_ = 0, targets_ = 0;
  bool on_cpu_, is_backward_, returns_list_;
};

void install_before_autograd(const Override& rule, const c10::OperatorHandle& op,
                             std::vector<c10::RegistrationHandleRAII>& handles) {
  const auto kernel = [rewrite = rule.before_autograd, arity = op.schema().arguments().size()](
                          const c10::SafeKernelFunction& previous, c10::DispatchKeySet keys,
                          Stack& stack) {
    rewrite(std::span(stack).last(arity));
    previous.callBoxed(previous.opHandle(), keys, &stack);
  };
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    handles.push_back(interpose(op, key, kernel));
  }
}

void install_overrides(const CoveredOperator& covered,
                       std::vector<c10::RegistrationHandleRAII>& handles) {
  using c10::BackendComponent;
  using c10::DispatchKey;
  const c10::DispatchKeySet backends =
      c10::getRuntimeDispatchKeySet(DispatchKey::CompositeExplicitAutograd) |
      c10::DispatchKeySet(DispatchKey::NestedTensor);
  for (const char* overload : covered.rule.overloads) {
    const std::optional<c10::OperatorHandle> op = find_aten_operator(overload);
    if (!op) {
      TORCH_WARN("torchops.patch(): this PyTorch has no operator aten::", overload,
                 ", so whatever took its place is not patched");
      continue;
    }
    if (covered.rule.before_autograd != nullptr)
      install_before_autograd(covered.rule, *op, handles);
    for (const DispatchKey key : backends) {
      const BackendComponent device = c10::toBackendComponent(key);
      const DispatchKey layout = c10::toFunctionalityKey(key);
      const bool is_sparse = layout == DispatchKey::Sparse || layout == DispatchKey::SparseCsr;
      // A backend without a kernel of its own composes other operators, and is counted there.
      const bool has_kernel =
          op->hasKernelForDispatchKey(key) ||
          (covered.rule.is_composite && (key == DispatchKey::CPU || key == DispatchKey::CUDA));
      if (!has_kernel || device == BackendComponent::MetaBit ||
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

// Installs all of them or, if one fails, none.
std::vector<c10::RegistrationHandleRAII> install_all(bool needs_randperm_option) {
  std::vector<c10::RegistrationHandleRAII> handles;
  for (const CoveredOperator& covered : patch_state().operators) {
    if (covered.rule.needs_randperm_option == needs_randperm_option) {
      install_overrides(covered, handles);
    }
  }
  return handles;
}

void configure_patch(bool active, bool strict, bool randperm) {
  PatchState& state = patch_state();
  const std::scoped_lock lock(state.mutex);
  state.strict = strict;
  if (!active) {
    state.kernels.clear();
  } else if (state.kernels.empty()) {
    state.kernels = install_all(/*needs_randperm_option=*/false);
  }
  if (!randperm) {
    state.randperm_kernels.clear();
  } else if (state.randperm_kernels.empty()) {
    state.randperm_kernels = install_all(/*needs_randperm_option=*/true);
  }
}

using Counts = c10::Dict<std::string, int64_t>;

// Calls served and calls passed on since the process started.
std::tuple<Counts, Counts> patch_counts() {
  PatchState& state = patch_state();
  Counts served;
  Counts passed;
  for (const auto& [name, count] : state.served) served.insert(std::string(name), count.load());
  const std::scoped_lock lock(state.mutex);
  for (const auto& [name, count] : state.passed) passed.insert(name, count);
  return {served, passed};
}

}  // namespace

OverrideFamily::OverrideFamily(WhenStrict when_strict, std::vector<Override> overrides) {
  PatchState& state = patch_state();
  for (Override& rule : overrides) {
    std::atomic<int64_t>* const served = &state.served[rule.name];
    state.operators.push_back({std::move(rule), when_strict, served});
  }
}

void count_served(std::string_view name) {
  auto& served = patch_state().served;
  const auto entry = served.find(name);
  TORCH_CHECK(entry != served.end(), "torchops.patch() does not cover ", name);
  record_served(entry->second, name);
}

void set_count_listener(CountListener listener) { patch_state().listener = listener; }

bool is_overridden(const c10::OperatorName& overload) {
  const auto matches = [name = c10::toString(overload)](const char* listed) {
    return name == c10::str("aten::", listed);
  };
  return std::ranges::any_of(patch_state().operators, [&](const CoveredOperator& covered) {
    return !covered.rule.sparse && std::ranges::any_of(covered.rule.overloads, matches);
  });
}

void check_same_device(const char* op, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || tensor.device() == tensors[0].device(),
                "Expected all tensors to be on the same device, but ", op, " got ",
                tensors[0].device(), " and ", tensor.device());
  }
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_configure_patch(bool active, bool strict, bool randperm) -> ()", &configure_patch);
  m.def("_patch_counts() -> (Dict(str, int), Dict(str, int))", &patch_counts);
}

}  // namespace torchops::ops::patch
