#include "ops/record/operator_facts.h"

#include <map>

namespace torchops::ops::record {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// `name` lacks "aten::".
Role role_of_aten(std::string_view name, const c10::OperatorHandle& op) {
  if (is_one_of(name, {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty",
                       "new_empty_strided", "resize_", "resize_as_"})) {
    return Role::Allocate;
  }
  if (name == "lift_fresh") return Role::Enter;
  // tolist(), numpy() and print() are no operators, but they all call resolve_conj.
  if (is_one_of(name, {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose",
                       "resolve_conj"})) {
    return Role::Read;
  }
  const bool changes_no_value =
      op.hasTag(at::Tag::inplace_view) ||
      is_one_of(name, {"set_", "set_data", "record_stream", "requires_grad_", "retain_grad",
                       "detach_", "_coalesced_"});
  return changes_no_value ? Role::Ignored : Role::Compute;
}

bool ignores_values_of_self(std::string_view name) {
  return name.ends_with("_like") || name.starts_with("new_") || name.starts_with("resize_") ||
         is_one_of(name, {"copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_",
                          "exponential_", "geometric_", "cauchy_", "log_normal_", "_foreach_zero_",
                          "_foreach_copy_"});
}

OperatorFacts describe_operator(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  OperatorFacts facts;
  const bool is_aten = schema.name().starts_with("aten::");
  facts.name = schema.name().substr(is_aten ? sizeof("aten::") - 1 : 0);
  if (is_aten) facts.role = role_of_aten(facts.name, op);
  if (facts.name.starts_with("c10d::") || facts.name.starts_with("_c10d_functional")) {
    facts.role = Role::Collective;
  }
  if (is_aten || facts.name.starts_with("detops::")) facts.handle = op;
  facts.may_write = !facts.handle;  // Other libraries' schemas often leave it out.
  facts.may_draw = op.hasTag(at::Tag::nondeterministic_seeded) || !facts.handle;
  for (const c10::Argument& argument : schema.arguments()) {
    const std::string& name = argument.name();
    ArgumentUse use;
    // The norm layers' schemas do not declare that they update their statistics.
    use.written =
        (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
        (is_one_of(name, {"running_mean", "running_var"}) && !facts.name.ends_with("backward"));
    use.read = !argument.is_out() && !(name == "self" && ignores_values_of_self(facts.name)) &&
               !is_one_of(name, {"layout", "pin_memory", "memory_format", "non_blocking"});
    if (name == "non_blocking") facts.non_blocking = facts.arguments.size();
    facts.may_draw |= name == "generator";
    facts.may_write |= use.written;
    facts.arguments.push_back(use);
  }
  facts.may_be_view = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  return facts;
}

}  // namespace

std::string_view name_of_role(Role role) {
  constexpr std::array kNames = {"compute", "allocate", "enter", "read", "collective", "save"};
  return kNames.at(static_cast<size_t>(role));
}

const OperatorFacts* facts_of(const at::RecordFunction& call) {
  thread_local std::unordered_map<std::string, OperatorFacts> known;
  thread_local std::string key;
  key.assign(call.name()).append(".").append(call.overload_name());
  auto entry = known.find(key);
  if (entry == known.end()) {
    const std::optional<c10::OperatorName> name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!op || name->name.starts_with("profiler::")) return nullptr;
    entry = known.emplace(key, describe_operator(*op)).first;
  }
  // A boxed call shows its caller's whole stack, which ends with the arguments.
  return entry->second.arguments.size() <= call.inputs().size() ? &entry->second : nullptr;
}

}  // namespace torchops::ops::record
