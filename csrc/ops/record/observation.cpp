#include "ops/record/observation.h"

namespace torchops::ops::record {
namespace {

GeneratorState state_of_generator(const at::Generator& generator) {
  return {generator.device().type(), generator.current_seed(), hash_now(generator.get_state())};
}

bool shares_storage(const at::Tensor& tensor, at::TensorList others) {
  return tensor.has_storage() && std::ranges::any_of(others, [&](const at::Tensor& other) {
           return other.has_storage() && other.is_alias_of(tensor);
         });
}

}  // namespace

Observation::Observation(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments)
    : facts_(&facts) {
  call_.name = facts.name;
  call_.role = facts.role;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (facts.arguments[i].written) collect_tensors(argument, written_);
    if (facts.arguments[i].read) {
      collect_tensors(argument, read_);
      call_.arguments = hash_plain_values(call_.arguments, argument);
    }
    if (argument.isGenerator() && argument.toGenerator().defined()) {
      generator_ = argument.toGenerator();
    }
    if (argument.isDevice()) device_ = argument.toDevice();
    if (argument.isTensor() && argument.toTensor().is_cuda())
      device_ = argument.toTensor().device();
  }
  non_blocking_ = facts.non_blocking && arguments[*facts.non_blocking].toBool();
}

bool Observation::before(Trace& trace, c10::ArrayRef<c10::IValue> arguments, bool replays) {
  if (trace.is_capturing(device_.is_cuda())) return false;
  if (facts_->role == Role::Collective) return true;
  // Inputs that cannot change are hashed afterwards: in the outputs' launch, and not for a view.
  if (facts_->may_write) {
    trace.add_snapshots(read_, call_.inputs);
    trace.launch_hashes();
    read_.clear();  // A compiled region frees its inputs as it goes.
  }
  if (facts_->may_draw && !generator_ && (device_.is_cpu() || device_.is_cuda())) {
    generator_ = at::globalContext().defaultGenerator(device_);
  }
  if (generator_) call_.generator = state_of_generator(*generator_);
  if (replays && facts_->role == Role::Compute && !facts_->may_be_view) {
    replay_.emplace(*facts_, arguments);
  }
  return true;
}

bool Observation::take_results(c10::ArrayRef<c10::IValue> results) {
  Tensors returned;
  for (const c10::IValue& result : results) collect_tensors(result, returned);
  if (facts_->role == Role::Collective) {
    written_.append(read_);
    read_.clear();
  }
  const size_t written_arguments = written_.size();
  for (at::Tensor& tensor : returned) {
    if (!shares_storage(tensor, read_) &&
        !shares_storage(tensor, at::TensorList(written_.data(), written_arguments))) {
      written_.push_back(std::move(tensor));
    }
  }
  const bool only_reads =
      facts_->role == Role::Enter || facts_->role == Role::Read || facts_->role == Role::Save;
  const auto has_values = [](const at::Tensor& tensor) { return tensor.numel() > 0; };
  return std::ranges::any_of(only_reads ? read_ : written_, has_values);
}

void Observation::write(Trace& trace, c10::ArrayRef<c10::IValue> results, const CallSite* site,
                        bool in_optimizer) {
  call_.site = site;
  call_.in_optimizer = in_optimizer;
  if (generator_ && state_of_generator(*generator_).state == call_.generator->state) {
    call_.generator.reset();
  }
  const bool arrives_later = facts_->role == Role::Collective ||
                             (non_blocking_ && device_.is_cuda() && written_[0].is_cpu());
  trace.add_snapshots(read_, call_.inputs);
  trace.add_snapshots(written_, call_.outputs, !arrives_later);
  trace.launch_hashes();
  if (facts_->role == Role::Read && !results.empty() && results.back().isScalar()) {
    call_.outputs.emplace_back().hash = Hash(hash_plain_values(0, results.back()));
  }
  trace.write_call(call_);
  if (replay_ && !arrives_later) {
    trace.write_replay(call_, call_.generator ? "draws random numbers" : replay_->verdict(results));
  }
}

}  // namespace torchops::ops::record
