#include "ops/record/replay.h"

#include "ops/record/hasher.h"
#include "ops/record/values.h"

namespace torchops::ops::record {
namespace {

c10::IValue copied_to_cpu(const c10::IValue& value) {
  if (value.isDevice()) return at::Device(at::kCPU);
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, copied_to_cpu(list.get(i)));
    return list;
  }
  if (!value.isTensor()) return value;
  const at::Tensor& tensor = value.toTensor();
  // A copy of a Python number would be promoted as a tensor is.
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return value;
  return tensor.to(tensor.options().device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
}

Tensors all_tensors(c10::ArrayRef<c10::IValue> results, c10::ArrayRef<c10::IValue> written) {
  Tensors tensors;
  for (const c10::IValue& value : results) collect_tensors(value, tensors);
  for (const c10::IValue& value : written) collect_tensors(value, tensors);
  return tensors;
}

}  // namespace

Replay::Replay(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) : facts_(&facts) {
  if (!facts.handle) return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    copies_.push_back(copied_to_cpu(arguments[i]));
    if (!facts.arguments[i].written) continue;
    written_.push_back(arguments[i]);
    written_copies_.push_back(copies_.back());
  }
}

std::string_view Replay::verdict(c10::ArrayRef<c10::IValue> results) {
  if (!facts_->handle) return "not PyTorch's";  // and may have effects beyond its tensors
  try {
    facts_->handle->callBoxed(copies_);
  } catch (const c10::Error&) {
    return "does not run on the CPU";
  }
  const Tensors here = all_tensors(results, written_);
  const Tensors there = all_tensors(copies_, written_copies_);
  const auto alike = [](const at::Tensor& a, const at::Tensor& b) {
    return can_hash(a) && can_hash(b) && a.dtype() == b.dtype() && a.sizes() == b.sizes();
  };
  if (!std::ranges::equal(here, there, alike)) return "gives other types or shapes";
  return std::ranges::equal(here, there, {}, hash_now, hash_now) ? "same" : "differs";
}

}  // namespace torchops::ops::record
