// The derivatives of a scatter, in reverse and forward mode. They use only elementwise operators
// and our own scatter and take, so their sums are exact, and they survive a bad index and can be
// differentiated again.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/compat/autograd.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {

// A call's arguments, with `dim` wrapped.
struct ScatterCall {
  at::Tensor self;
  int64_t dim;
  at::Tensor index, src;
  ScatterOptions options;
};

inline bool is_differentiated(const at::Tensor& self, const at::Tensor& src) {
  return needs_history(self, src) || has_tangent(self, src);
}

// Gives `result` its history and tangent.
void differentiate(const ScatterCall& call, const at::Tensor& result);

// The same for `call.self`, which `run` overwrites.
void differentiate_in_place(ScatterCall call, c10::function_ref<void()> run);

// Zeroes each of `updates` that a later one overwrites in a "set" into `table`.
at::Tensor without_overwritten(const at::Tensor& updates, const at::Tensor& table, int64_t dim,
                               const at::Tensor& index);

}  // namespace torchops::ops
