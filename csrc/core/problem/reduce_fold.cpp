#include "core/problem/reduce_fold.h"

#include <algorithm>

namespace torchops {
namespace {

// Stride 0 goes last: an expanded axis has no memory to be close in. Ties keep their order, and
// no memory is allocated.
void sort_by_stride(std::span<Axis> dims) {
  const auto is_closer = [](const Axis& a, const Axis& b) {
    return static_cast<uint64_t>(a.stride - 1) < static_cast<uint64_t>(b.stride - 1);
  };
  for (auto dim = dims.begin(); dim != dims.end(); ++dim) {
    std::rotate(std::upper_bound(dims.begin(), dim, *dim, is_closer), dim, dim + 1);
  }
}

// `single` stands in where all dims have size 1.
bool merge(std::span<const Axis> dims, Axis single, Axes& axes, int64_t& elements) {
  axes.count = 0;
  elements = 1;
  for (const Axis& dim : dims) {
    if (dim.size == 1) continue;
    elements *= dim.size;
    if (axes.count > 0) {
      Axis& inner = axes.axes[axes.count - 1];
      if (dim.stride == inner.size * inner.stride &&
          dim.out_stride == inner.size * inner.out_stride) {
        inner.size *= dim.size;
        continue;
      }
    }
    if (axes.count == Axes::kMax) return false;
    axes.axes[axes.count++] = dim;
  }
  if (axes.count == 0) axes.axes[axes.count++] = single;
  return true;
}

}  // namespace

bool fold_axes(std::span<Axis> kept, std::span<Axis> reduced, ReduceProblem& problem) {
  sort_by_stride(kept);
  const bool order_matters =
      problem.reduction == Reduction::Prod && problem.out_type >= DType::Float16;
  if (!order_matters) sort_by_stride(reduced);
  return merge(kept, {1, 0, 0}, problem.kept, problem.outputs) &&
         merge(reduced, {1, 1, 0}, problem.reduced, problem.terms);
}

}  // namespace torchops
