// The checks, result shapes and result types of the reductions, for real and symbolic sizes.
#pragma once

#include <ATen/WrapDimUtilsMulti.h>

#include "core/problem/reduce.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

using DimMask = std::bitset<at::dim_bitset_size>;

// Empty `dims` means all of them. A 0-d tensor takes the dims 0 and -1.
inline DimMask reduced_dims(at::IntArrayRef dims, int64_t rank) {
  const DimMask mask = at::dim_list_to_bitset(dims, rank);
  return dims.empty() ? ~mask : mask;
}

// Size is int64_t or c10::SymInt.
template <typename Size>
auto reduced_sizes(c10::ArrayRef<Size> sizes, DimMask mask, bool keepdim) {
  c10::SmallVector<Size, at::kDimVectorStaticSize> result;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (!mask[dim]) {
      result.push_back(sizes[dim]);
    } else if (keepdim) {
      result.emplace_back(1);
    }
  }
  return result;
}

// As the `reduce` argument spells it.
std::string_view reduction_name(Reduction reduction);

// Raises unless `reduction` takes this correction.
double check_correction(const at::Scalar& correction, Reduction reduction);

// Raises unless `self` can be reduced so. Returns the type of the result, or of the values.
at::ScalarType check_reduction(const at::Tensor& self, at::IntArrayRef dims, DimMask mask,
                               Reduction reduction, std::optional<at::ScalarType> dtype);

}  // namespace torchops::ops
