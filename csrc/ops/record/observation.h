// One call of an operator or a compiled region, from before it runs until its line is written.
#pragma once

#include "ops/record/replay.h"
#include "ops/record/trace.h"

namespace torchops::ops::record {

// Use it under Unobserved.
class Observation {
 public:
  Observation(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments);

  // False if the call is being captured in a CUDA graph, and so does not run.
  bool before(Trace& trace, c10::ArrayRef<c10::IValue> arguments, bool replays);

  // Whether the call did more than make views. If so, write() comes next.
  bool take_results(c10::ArrayRef<c10::IValue> results);
  void write(Trace& trace, c10::ArrayRef<c10::IValue> results, const CallSite* site,
             bool in_optimizer);

 private:
  const OperatorFacts* facts_;
  RecordedCall call_;
  Tensors read_, written_;
  at::Device device_ = at::kCPU;
  bool non_blocking_ = false;
  std::optional<at::Generator> generator_;
  std::optional<Replay> replay_;
};

}  // namespace torchops::ops::record
