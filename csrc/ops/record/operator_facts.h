// What the recorder needs to know of an operator, from its schema and a few lists of names.
#pragma once

#include <string>
#include <vector>

#include "ops/compat/observing.h"

namespace torchops::ops::record {

enum class Role : uint8_t {
  Compute,
  Allocate,    // its result is unwritten memory
  Enter,       // its argument has just been made from Python's or NumPy's data
  Read,        // Python gets its argument's values, or its result
  Collective,  // it writes its arguments later, with other processes' data
  Save,        // not an operator: torch.save or pickle takes a storage
  Ignored,
};

// As a trace spells it.
std::string_view name_of_role(Role role);

struct ArgumentUse {
  bool read = true, written = false;
};

struct OperatorFacts {
  std::string name;
  Role role = Role::Compute;
  std::vector<ArgumentUse> arguments;
  std::optional<c10::OperatorHandle> handle;  // only of PyTorch's operators and ours
  bool may_write = false, may_draw = false, may_be_view = false;
  std::optional<size_t> non_blocking;  // the position of that argument
};

// Null for a profiler's range or an autograd.Function, whose operators are observed instead.
const OperatorFacts* facts_of(const at::RecordFunction& call);

}  // namespace torchops::ops::record
