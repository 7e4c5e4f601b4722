// Every reduction, folded to one form: the kept axes number the outputs, and the reduced axes
// number the terms of each.
#pragma once

#include "core/numeric/dtype.h"
#include "core/numeric/portable.h"

namespace torchops {

enum class Reduction : uint8_t {
  Sum,
  Nansum,
  AbsSum,  // the norm of order 1 of real floating-point terms
  Mean,
  Prod,
  Amax,
  Amin,
  Any,
  All,
  Var,
  Std,
  Norm,  // of order 2
  LogSumExp,
  ArgMax,  // the first NaN or else the first extreme, with its position
  ArgMin,
};

constexpr bool is_sum(Reduction reduction) { return reduction <= Reduction::Mean; }
constexpr bool is_statistic(Reduction reduction) {
  return reduction >= Reduction::Var && reduction <= Reduction::LogSumExp;
}
constexpr bool has_position(Reduction reduction) { return reduction >= Reduction::ArgMax; }

// Strides are in elements. A reduced axis has no out_stride.
struct Axis {
  int64_t size, stride, out_stride;
};

struct Offsets {
  int64_t in, out;
};

// At least one axis, innermost first.
struct Axes {
  static constexpr int kMax = 8;
  int count;
  Axis axes[kMax];

  TORCHOPS_INLINE const Axis& operator[](int i) const { return axes[i]; }

  // Where element `number` lies, counting over the axes from `first` outward.
  TORCHOPS_INLINE Offsets locate(int64_t number, int first = 0) const {
    Offsets offsets{0, 0};
    auto rest = static_cast<uint64_t>(number);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = first; i < count - 1; ++i) {
      const uint64_t outer = rest / static_cast<uint64_t>(axes[i].size);
      const auto index = static_cast<int64_t>(rest - outer * static_cast<uint64_t>(axes[i].size));
      offsets.in += index * axes[i].stride;
      offsets.out += index * axes[i].out_stride;
      rest = outer;
    }
    const auto index = static_cast<int64_t>(rest);
    return {offsets.in + index * axes[count - 1].stride,
            offsets.out + index * axes[count - 1].out_stride};
  }
};

// `outputs` and `terms` are positive.
struct ReduceProblem {
  Reduction reduction = Reduction::Sum;
  // Sums and products cast each term to out_type, which is not Bool; extremes keep their type.
  // Statistics take floating-point terms, and only from 16 to 32 bits may their type change.
  // Only Prod, and Any and All up to Complex64, take complex types: a complex sum is a real one
  // with one more kept axis.
  DType in_type = DType::Float32, out_type = DType::Float32;
  const void* in = nullptr;
  void* out = nullptr;
  int64_t* positions = nullptr;  // ArgMax and ArgMin, which reduce one axis; laid out like `out`
  int64_t outputs = 1, terms = 1;
  // Both are sorted by stride, with stride 0 last, but the terms of Prod stay in logical order.
  Axes kept{}, reduced{};
  double correction = 0;  // Var and Std divide by the terms less this

  // A run is the terms along the innermost reduced axis; an output has this many runs.
  int64_t runs() const { return terms / reduced[0].size; }

  // Whether an output's terms lie closer together than neighbouring outputs do.
  TORCHOPS_INLINE bool is_along_rows() const {
    return kept[0].stride == 0 || (reduced[0].stride != 0 && reduced[0].stride < kept[0].stride);
  }
};

}  // namespace torchops
