// Checks of the arguments that the operators behind torchops.Grouping share.
#pragma once

#include "ops/grouping/operators.h"

namespace torchops::ops {

// Checks that each list is empty or has the tensors of a grouping, both over the same updates, and
// returns the number of those. On the CPU it also checks every value that a kernel would follow; on
// CUDA that would take more launches than the call itself.
c10::SymInt check_groupings(GroupTensors groups, GroupTensors gather);

// After check_groupings: `rows` has a row for each group of `side`, one of the two in a call, or
// for each update if `side` is empty.
void check_group_rows(const char* name, const at::Tensor& rows, GroupTensors side,
                      GroupTensors other);

void check_group_integers(std::string_view op, const char* name, const at::Tensor& tensor);

// The type of the product of two floating-point tensors, which have one type or are float32 beside
// 16 bits.
at::ScalarType product_type(const char* names, const at::Tensor& a, const at::Tensor& b);

// Whether `wide` is `type` itself, or float32 beside a 16-bit `type`.
bool is_same_or_widened(at::ScalarType type, at::ScalarType wide);

}  // namespace torchops::ops
