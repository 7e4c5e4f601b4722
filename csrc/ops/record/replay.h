// Repeats an operator on CPU copies of its inputs, for `verify --against cpu`.
#pragma once

#include "ops/record/operator_facts.h"

namespace torchops::ops::record {

// Use it under Unobserved.
class Replay {
 public:
  // Before the operator runs.
  Replay(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments);

  // After it has run: "same", "differs", or why the two cannot be compared.
  std::string_view verdict(c10::ArrayRef<c10::IValue> results);

 private:
  const OperatorFacts* facts_;
  std::vector<c10::IValue> copies_, written_, written_copies_;
};

}  // namespace torchops::ops::record
