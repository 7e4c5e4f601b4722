// What the kernels of the operators behind torchops.Grouping share, also with their derivatives.
#pragma once

#include "ops/grouping/segments.h"

namespace torchops::ops {

// A GroupedIndex as an operator's Tensor[] argument: its members in order, without an undefined
// `order`. An empty list puts each update in a group of its own. Only _group_index,
// _group_offsets and _group_edges make valid ones.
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
inline constexpr ScatterOptions kGroupSum{kGroupingName, ScatterReduce::Sum,
                                          /*include_self=*/false};

// The updates of two checked lists by `groups`, with the flags of both, and without source rows.
GroupedUpdates updates_by_group(GroupTensors groups, GroupTensors gather);

// Defines an operator that has one kernel for every device, which returns early for meta tensors.
template <typename Kernel>
void define_group_operator(torch::Library& m, const std::string& schema, Kernel kernel) {
  m.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  const std::string name = schema.substr(0, schema.find('('));
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    m.impl(name.c_str(), torch::dispatch(key, Kernel(kernel)));
  }
}

// What an empty group gives, in the shape of the result: 1 for a product, else 0.
at::Tensor empty_group_values(const at::Tensor& src, c10::SymInt groups, bool is_product);

}  // namespace torchops::ops
