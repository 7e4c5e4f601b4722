#include "ops/compat/interpose.h"

namespace torchops::ops::patch {
namespace {

class InterposedKernel final : public c10::OperatorKernel {
 public:
  InterposedKernel(c10::SafeKernelFunction previous, Interposer kernel)
      : previous_(std::move(previous)), kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    kernel_(previous_, keys, *stack);
  }

 private:
  c10::SafeKernelFunction previous_;
  Interposer kernel_;
};

class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

c10::RegistrationHandleRAII interpose(const c10::OperatorHandle& op, c10::DispatchKey key,
                                      Interposer kernel) {
  // PyTorch warns only of the first override in a process. Under WarnAlways ours does not count as
  // that one, so the user is still warned of another library's.
  const c10::WarningUtils::WarnAlways always;
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  auto functor = std::make_unique<InterposedKernel>(op.getComputedKernelForDispatchKey(key),
                                                    std::move(kernel));
  return c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(functor)),
      std::nullopt, nullptr, "registered by torchops.patch()");
}

std::optional<c10::OperatorHandle> find_aten_operator(std::string_view overload) {
  const size_t dot = std::min(overload.find('.'), overload.size());
  const std::string_view suffix = overload.substr(std::min(dot + 1, overload.size()));
  return c10::Dispatcher::singleton().findSchema(
      {c10::str("aten::", overload.substr(0, dot)), std::string(suffix)});
}

std::vector<c10::OperatorHandle> operators_of_library(std::string_view library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> operators;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() != library) continue;
    if (const auto op = dispatcher.findSchema(name)) operators.push_back(*op);
  }
  return operators;
}

}  // namespace torchops::ops::patch
