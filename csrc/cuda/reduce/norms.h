// The norms of many arrays at once, as torch._foreach_norm takes them.
#pragma once

#include <span>

#include "core/problem/reduce.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

struct NormArray {
  const void* in;
  void* out;
  int64_t terms;  // may be 0
};

// `reduction` is Norm or AbsSum. The types are one floating-point type, or 16 bits and float32.
struct NormsProblem {
  Reduction reduction;
  DType in_type, out_type;
  std::span<const NormArray> arrays;
};

int64_t norms_scratch_bytes(const NormsProblem& problem);

// Scratch is uninitialized and aligned to 256 bytes.
void reduce_norms(const NormsProblem& problem, void* scratch, const Context& context);

}  // namespace torchops::cuda
