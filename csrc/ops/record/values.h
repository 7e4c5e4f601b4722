// Takes an operator's boxed arguments and results apart.
#pragma once

#include "ops/compat/observing.h"

namespace torchops::ops::record {

using Tensors = c10::SmallVector<at::Tensor, 4>;

// Calls visit(value) for a value or, if it is a list, for each of its items.
template <typename Visit>
void for_each_item(const c10::IValue& value, const Visit& visit) {
  if (!value.isList()) return visit(value);
  for (const c10::IValue& item : value.toListRef()) for_each_item(item, visit);
}

// Adds the tensors in a value. A sparse one counts as its indices and values.
void collect_tensors(const c10::IValue& value, Tensors& tensors);

bool holds_wrappers(c10::ArrayRef<c10::IValue> values);

// Continues a hash over the numbers and strings in a value.
uint64_t hash_plain_values(uint64_t hash, const c10::IValue& value);

}  // namespace torchops::ops::record
