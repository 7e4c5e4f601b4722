#pragma once

#include "core/numeric/dtype.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// Empty for a type that has no kernels.
inline std::optional<DType> find_dtype(at::ScalarType type) {
  switch (type) {
    case at::kBool:
      return DType::Bool;
    case at::kByte:
      return DType::UInt8;
    case at::kUInt16:
      return DType::UInt16;
    case at::kUInt32:
      return DType::UInt32;
    case at::kUInt64:
      return DType::UInt64;
    case at::kChar:
      return DType::Int8;
    case at::kShort:
      return DType::Int16;
    case at::kInt:
      return DType::Int32;
    case at::kLong:
      return DType::Int64;
    case at::kHalf:
      return DType::Float16;
    case at::kBFloat16:
      return DType::BFloat16;
    case at::kFloat:
      return DType::Float32;
    case at::kDouble:
      return DType::Float64;
    case at::kComplexHalf:
      return DType::Complex32;
    case at::kComplexFloat:
      return DType::Complex64;
    case at::kComplexDouble:
      return DType::Complex128;
    default:
      return std::nullopt;
  }
}

inline DType dtype_of(const char* op, at::ScalarType type) {
  const std::optional<DType> found = find_dtype(type);
  if (found) return *found;
  C10_THROW_ERROR(NotImplementedError, c10::str(op, "(): not implemented for dtype ", type));
}

}  // namespace torchops::ops
