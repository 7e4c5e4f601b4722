// What the kernels of the operators behind torchops.Grouping share with their derivatives.
#pragma once

#include "ops/compat/torch.h"

namespace torchops::ops {

// A GroupedIndex as an operator's Tensor[] argument: its members in order, without an undefined
// `order`. An empty list puts each update in a group of its own. Only _group_index and
// _group_offsets make valid ones.
//
// An operator joins two of them over the same updates. Update u reads the row that `gather` gives
// it and adds to the row that `groups` gives it, so swapping the two transposes the operator.
struct GroupTensors {
  static constexpr size_t kMaxSize = 4;
  at::TensorList list;

  explicit operator bool() const { return !list.empty(); }

  const at::Tensor& offsets() const { return list[0]; }
  at::Tensor keys() const { return list.empty() ? at::Tensor() : list[1]; }
  at::Tensor fault() const { return list.empty() ? at::Tensor() : list[2]; }
  at::Tensor order() const { return list.size() == kMaxSize ? list[3] : at::Tensor(); }

  c10::SymInt size() const { return offsets().sym_size(0) - 1; }
  c10::SymInt count() const { return list[1].sym_size(0); }
};

inline constexpr const char* kGroupingName = "Grouping";

// What an empty group gives, in the shape of the result: 1 for a product, else 0.
at::Tensor empty_group_values(const at::Tensor& src, c10::SymInt groups, bool is_product);

}  // namespace torchops::ops
