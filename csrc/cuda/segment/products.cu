// Products of groups, in the order of core/numeric/product_tree.h. The groups must be in ascending
// order. A thread takes a column of a short group. The threads of a block take aligned runs of a
// long one, which are subtrees.
#include "core/numeric/product_tree.h"
#include "cuda/segment/rows.cuh"

namespace torchops::cuda {
namespace {

using geometry::kSegmentThreads;

// The product of the terms [first, last) of a group, of which `self`, if included, is the first.
template <typename T>
__device__ __noinline__ typename Product<T>::Wide multiply_terms(const ScatterJob& job,
                                                                 const Segments& segments,
                                                                 const Group& group, int64_t column,
                                                                 int64_t first, int64_t last) {
  ProductTree<T> tree;
  if (job.include_self && first == 0) {
    tree.push(Product<T>::widen(job.old_value<T>(group.key, column)));
    ++first;
  }
  const int64_t origin = group.begin - job.include_self;
  for_each_row(
      job, segments, group.key, origin + first, 1, origin + last, OneColumn<T>(column),
      [&](const Elements<T, 1>& term, int64_t) { tree.push(Product<T>::widen(term.values[0])); });
  return tree.root();
}

template <typename T>
__device__ void multiply_long_groups(const ScatterJob& job, const Segments& segments) {
  __shared__ LongTile tile;
  __shared__ typename Product<T>::Wide subtrees[kSegmentThreads];
  const int lanes = segments.tile_lanes;
  for (bool is_first = true; take_long_tile(job, segments, is_first, tile); is_first = false) {
    const int64_t terms = tile.end - tile.begin + job.include_self;
    const int64_t run = int64_t{1} << bit_width((terms - 1) / (kSegmentThreads / lanes));
    const int64_t first = threadIdx.x / lanes * run;
    const int64_t column = tile.first_column + threadIdx.x % lanes;
    if (first < terms && column < job.width) {
      subtrees[threadIdx.x] =
          multiply_terms<T>(job, segments, tile.group, column, first, lesser(first + run, terms));
    }
    __syncthreads();
    if (threadIdx.x >= tile.columns) continue;
    ProductTree<T, 9> tree;
    for (int i = 0; i * run < terms; ++i) tree.push(subtrees[i * lanes + threadIdx.x]);
    *job.out.at<T>(tile.group.key, column) = Product<T>::round(tree.root());
  }
}

template <typename T>
__global__ __launch_bounds__(kSegmentThreads) void multiply_groups(
    const __grid_constant__ ScatterJob job, const __grid_constant__ Segments segments) {
  if (segments.header->fault != 0 || job.failed_earlier())
    return abandon(job, blockIdx.x, gridDim.x);
  if (blockIdx.x < segments.long_blocks) return multiply_long_groups<T>(job, segments);

  const int64_t thread = int64_t{blockIdx.x - segments.long_blocks} * kSegmentThreads + threadIdx.x;
  const int64_t number = segments.by_vectors.divide(thread);
  if (number >= segments.groups) return;
  const int64_t column = thread - number * job.width;
  const Group group = segments.list[number];
  const int64_t count = group.end - group.begin;
  if (count > segments.short_rows || (count == 0 && (segments.sparse || job.in_place))) return;
  *job.out.at<T>(group.key, column) =
      count == 0 ? job.old_value<T>(group.key, column)
                 : Product<T>::round(multiply_terms<T>(job, segments, group, column, 0,
                                                       count + job.include_self));
}

}  // namespace

void multiply_segments(const ScatterJob& job, const Segments& segments, const Context& context) {
  const auto run_with = [&]<typename T>(T) {
    launch<multiply_groups<T>>(context, segments.grid(), job, segments);
  };
  switch (job.dtype) {
    case DType::Complex32:
      return run_with(Complex<Half>{});
    case DType::Complex64:
      return run_with(Complex<float>{});
    case DType::Complex128:
      return run_with(Complex<double>{});
    default:
      return is_floating(job.dtype) ? visit_float(job.dtype, run_with)
                                    : visit_bits(job.dtype, run_with);
  }
}

}  // namespace torchops::cuda
