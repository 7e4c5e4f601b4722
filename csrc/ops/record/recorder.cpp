// Observes the outermost operator that each thread runs. A RecordFunction observer takes no part in
// dispatch, so it changes no result and compiled code stays compiled.
#include <pthread.h>
#include <pybind11/stl.h>

#include <atomic>
#include <mutex>

#include "ops/compat/python_values.h"
#include "ops/record/observation.h"
#include "ops/runtime/bindings.h"

namespace torchops::ops::record {
namespace {

class Recorder {
 public:
  Recorder(const std::string& path, std::string_view header, bool with_replays)
      : replays(with_replays), trace_(std::make_unique<Trace>(path, header)) {}

  // Calls use(trace), unless the trace has ended. PyTorch would log an error here and go on, so
  // the first one ends the trace, and stop() raises it.
  template <typename Use>
  void with_trace(const Use& use) {
    const std::unique_lock lock = take_lock();
    if (!trace_) return;
    const Unobserved unobserved;
    try {
      use(*trace_);
    } catch (const std::exception& error) {
      error_ = error.what();
      trace_.reset();
    }
  }

  void stop() {
    with_trace([&](Trace& trace) {
      trace.finish();
      trace_.reset();
    });
    TORCH_CHECK(error_.empty(), "torchops: the trace was cut short: ", error_);
  }

  const bool replays;

 private:
  // The holder of the lock may need the GIL to copy or drop a tensor.
  std::unique_lock<std::mutex> take_lock() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock) return lock;
    std::optional<pybind11::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    lock.lock();
    return lock;
  }

  std::mutex mutex_;
  std::unique_ptr<Trace> trace_;
  std::string error_;
};

// Never destroyed: another thread may still be inside an operator when the recording ends.
std::atomic<Recorder*> active_recorder{nullptr};
std::vector<at::CallbackHandle> recorder_callbacks;

// Operators, regions and compilations that this thread is inside. What they call is their own.
thread_local int recording_depth = 0;
thread_local int optimizer_depth = 0;

class OpenCall final : public at::ObserverContext {
 public:
  // Null for a call that is not recorded.
  static std::unique_ptr<OpenCall> begin(const OperatorFacts& facts,
                                         c10::ArrayRef<c10::IValue> arguments) {
    Recorder* const recorder = active_recorder;
    if (recorder == nullptr || recording_depth > 0 || holds_wrappers(arguments)) return nullptr;
    auto call = std::make_unique<OpenCall>();
    call->recorder_ = recorder;
    if (facts.role != Role::Ignored) {
      recorder->with_trace([&](Trace& trace) {
        if (!call->observation_.emplace(facts, arguments)
                 .before(trace, arguments, recorder->replays)) {
          call->observation_.reset();
        }
      });
    }
    ++recording_depth;
    return call;
  }

  void end(c10::ArrayRef<c10::IValue> results, bool failed) {
    --recording_depth;
    bool has_line = false;
    if (observation_ && !failed && !holds_wrappers(results)) {
      const Unobserved unobserved;
      has_line = observation_->take_results(results);
    }
    if (!has_line && !has_new_autograd_nodes()) return;
    const CallSite* const site = current_call_site();
    remember_forward_site(site);
    if (!has_line) return;
    recorder_->with_trace(
        [&](Trace& trace) { observation_->write(trace, results, site, optimizer_depth > 0); });
  }

  bool is_unwinding() const { return std::uncaught_exceptions() > exceptions_; }

 private:
  Recorder* recorder_ = nullptr;
  std::optional<Observation> observation_;
  int exceptions_ = std::uncaught_exceptions();
};

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  const OperatorFacts* const facts = recording_depth == 0 ? facts_of(call) : nullptr;
  if (facts == nullptr) return nullptr;
  return OpenCall::begin(*facts,
                         call.inputs().slice(call.inputs().size() - facts->arguments.size()));
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* context) {
  if (auto* const open = static_cast<OpenCall*>(context)) {
    const c10::ArrayRef<c10::IValue> stack = call.outputs();
    open->end(stack.slice(stack.size() - std::min(stack.size(), call.num_outputs())),
              open->is_unwinding());
  }
}

// Every torch.optim optimizer runs its step inside a range of this name.
bool is_optimizer_step(const at::RecordFunction& range) {
  return std::string_view(range.name()).starts_with("Optimizer.step#");
}

std::unique_ptr<at::ObserverContext> before_range(const at::RecordFunction& range) {
  if (is_optimizer_step(range)) ++optimizer_depth;
  return nullptr;
}

void after_range(const at::RecordFunction& range, at::ObserverContext* /*none*/) {
  if (!is_optimizer_step(range) || --optimizer_depth > 0 || recording_depth > 0) return;
  if (Recorder* const recorder = active_recorder) {
    recorder->with_trace([](Trace& trace) { trace.end_step(); });
  }
}

void start_recording(const std::string& path, std::string_view header, bool replays) {
  TORCH_CHECK(active_recorder == nullptr, "torchops is already recording this process");
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { active_recorder = nullptr; });
  active_recorder = new Recorder(path, header, replays);
  if (!recorder_callbacks.empty()) return;  // A forked child has its parent's.
  recorder_callbacks = {
      at::addGlobalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                .needsInputs(true)
                                .needsOutputs(true)
                                .scopes({at::RecordScope::FUNCTION})),
      at::addGlobalCallback(at::RecordFunctionCallback(before_range, after_range)
                                .scopes({at::RecordScope::USER_SCOPE}))};
}

void stop_recording() {
  for (const at::CallbackHandle handle : std::exchange(recorder_callbacks, {})) {
    at::removeCallback(handle);
  }
  if (Recorder* const recorder = active_recorder.exchange(nullptr)) recorder->stop();
}

std::vector<c10::IValue> boxed_from_python(const pybind11::iterable& objects) {
  std::vector<c10::IValue> values;
  for (const pybind11::handle object : objects) values.push_back(python::tensor_or_integer(object));
  return values;
}

// Records run() as one operator, which reads `inputs` and writes those at the places `written`.
pybind11::object record_region(const pybind11::iterable& inputs, const std::vector<size_t>& written,
                               const pybind11::function& run) {
  OperatorFacts facts;
  facts.name = "compiled region";
  facts.may_write = facts.may_draw = true;
  std::vector<c10::IValue> arguments = boxed_from_python(inputs);
  facts.arguments.resize(arguments.size());
  for (const size_t i : written) facts.arguments.at(i).written = true;
  const std::unique_ptr<OpenCall> call = OpenCall::begin(facts, arguments);
  arguments.clear();
  if (!call) return run();
  pybind11::object outputs;
  std::vector<c10::IValue> results;
  try {
    outputs = run();
    const bool is_list = PyList_Check(outputs.ptr()) || PyTuple_Check(outputs.ptr());
    results = boxed_from_python(is_list ? outputs : pybind11::make_tuple(outputs));
  } catch (...) {
    call->end({}, /*failed=*/true);
    throw;
  }
  call->end(results, /*failed=*/false);
  return outputs;
}

void record_saved(pybind11::handle object) {
  static const OperatorFacts facts = [] {
    OperatorFacts save;
    save.name = "torch.save";
    save.role = Role::Save;
    save.arguments.resize(1);
    return save;
  }();
  if (active_recorder == nullptr) return;
  const at::Storage storage = python::storage(object);
  if (!storage.device().is_cpu() && !storage.device().is_cuda()) return;
  const c10::IValue words = [&] {
    const Unobserved unobserved;
    return words_of_storage(storage);
  }();
  if (const auto call = OpenCall::begin(facts, words)) call->end({}, /*failed=*/false);
}

const Bindings kRecorderBindings([](pybind11::module_& module) {
  module.def("start_recording", &start_recording);
  module.def("stop_recording", &stop_recording);
  module.def("is_recording", [] { return active_recorder != nullptr; });
  module.def("record_region", &record_region);
  module.def("record_saved", &record_saved);
  module.def("pause_recording", [](bool pause) { recording_depth += pause ? 1 : -1; });
  module.def("record_line", [](std::string_view json) {
    if (Recorder* const recorder = active_recorder) {
      recorder->with_trace([&](Trace& trace) { trace.write_line(json); });
    }
  });
});

}  // namespace
}  // namespace torchops::ops::record
