#include "ops/compat/calling_thread.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/record_function.h>

#include <typeinfo>

#include "ops/compat/autograd.h"

namespace torchops::ops {
namespace {

// Autograd copies the caller's thread-local Python objects to its threads, also in a nested pass.
// A real object would need the GIL, so the number travels as the deleter of a null pointer.
struct ThreadNumberTag {
  uint64_t number;

  void operator()(c10::SafePyObject* /*null*/) const {}
};

bool is_builtin_node(const torch::autograd::Node& node) {
  // CppNode is a template, which a dynamic_cast cannot test for.
  const std::string_view type = typeid(node).name();
  if (type.find("CppNode") != std::string_view::npos) return false;
  return type.find("PyNode") == std::string_view::npos || node.name() == "CompiledFunctionBackward";
}

}  // namespace

uint64_t this_thread_number() { return at::RecordFunction::currentThreadId(); }

uint64_t calling_thread_number() {
  using Objects = at::impl::ThreadLocalPythonObjects;
  static const auto& key = *new std::string("torchops_thread");  // still needed at exit
  if (Objects::contains(key)) return std::get_deleter<ThreadNumberTag>(Objects::get(key))->number;
  const uint64_t number = this_thread_number();
  if (const auto node = torch::autograd::get_current_node()) {
    return node->thread_id() == number ? kUnknownThread : node->thread_id();
  }
  Objects::set(key, std::shared_ptr<c10::SafePyObject>(nullptr, ThreadNumberTag{number}));
  return number;
}

bool in_builtin_backward() {
  const auto node = torch::autograd::get_current_node();
  return node && is_builtin_node(*node);
}

bool repeats_forward_of(uint64_t thread) {
  const auto node = torch::autograd::get_current_node();
  return node && node->thread_id() == thread && node->tensor_pre_hooks().empty() &&
         node->pre_hooks().empty() && node->post_hooks().empty() &&
         !node->tensor_post_acc_grad_hooks() && is_builtin_node(*node);
}

}  // namespace torchops::ops
