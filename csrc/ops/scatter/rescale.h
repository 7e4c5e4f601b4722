#pragma once

#include "ops/compat/autograd.h"

namespace torchops::ops {

// The terms of a sum with `alpha`: round(round(alpha) × source), in source's dtype. Differentiable.
at::Tensor times_alpha(const char* op, const at::Tensor& source, const at::Scalar& alpha);

// Whether those are `source` itself. Raises for a complex alpha with a real source.
bool is_unit_alpha(const char* op, const at::Tensor& source, const at::Scalar& alpha);

// A double takes two of a node's numbers, because SymInt reserves part of int64.
void save_double(History& history, double value);
double saved_double(const Saved& saved, size_t first);

}  // namespace torchops::ops
