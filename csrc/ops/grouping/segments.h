// Reductions over updates that are grouped beforehand, for CPU and CUDA tensors below autograd.
// None waits for the GPU. `op` is a static string that names the caller in errors.
#pragma once

#include <array>

#include "ops/scatter/scatter.h"

namespace torchops::ops {

// Each of keys.numel() updates belongs to exactly one group. The arrays are new and contiguous, and
// int32 unless that is too narrow.
struct GroupedIndex {
  at::Tensor offsets;  // group g has the places offsets[g] ... offsets[g + 1] - 1
  at::Tensor keys;     // each update's group; may be out of range if `fault` is set
  at::Tensor fault;    // one int32: nonzero after a bad index on CUDA (the CPU raises at once)
  at::Tensor order;    // the update at each place; undefined if that is the place itself
};

// `index` is 1-D, int32 or int64.
GroupedIndex group_index(const char* op, const at::Tensor& index, int64_t size);

// group_index for both rows of `edges`, of shape (2, count), with one flag for the two. The updates
// of a group may come in any order, which only Prod, Set and positions depend on.
std::array<GroupedIndex, 2> group_edges(const char* op, const at::Tensor& edges,
                                        std::array<int64_t, 2> sizes);

// Each row of `offsets` (its last dim) divides `count` updates of its own; rows are laid end to
// end. A row runs from 0 to `count`, unless `open_ends`: then the updates before its first offset
// and from its last one form two more groups.
GroupedIndex group_offsets(const char* op, const at::Tensor& offsets, int64_t count,
                           bool open_ends);

// Updates by group, and the row and weight of each.
// Tensors are 1-D and contiguous, and all but `offsets`
// may be undefined. Updates outside [offsets[0], offsets[-1]) are left out.
struct GroupedUpdates {
  int64_t count = 0;       // of the updates
  at::Tensor offsets;      // int32 or int64, as are the next two
  at::Tensor order;        // must be valid
  at::Tensor source_rows;  // the row of src that each update reads
  at::Tensor weights;      // of src's type, real; for Sum and Mean
  at::Tensor fault;        // as in GroupedIndex; makes the result NaN
};

// Checks updates.source_rows, which come from a user, as indices into a src of `rows` rows. On CUDA
// it sets updates.fault, which must be undefined or belong to this call alone.
void check_source_rows(const char* op, GroupedUpdates& updates, int64_t rows);

// The same, and the offsets too. An earlier updates.fault is copied first, so it may be shared.
void check_updates(const char* op, GroupedUpdates& updates, int64_t rows);

// The problem that reduces `updates` into `out`, a new contiguous (groups, ...) that is not empty.
// The caller adds the terms and, if `updates` has no offsets, the index.
ScatterProblem problem_of(const GroupedUpdates& updates, const ScatterOptions& options,
                          const at::Tensor& out);

// Reduces the rows of src, of shape (rows, ...), to a new contiguous (groups, ...). `self` has that
// shape, or is undefined for zeros. For ArgMax and ArgMin, *positions gets each winner's update
// number, or updates.count where there is none.
at::Tensor reduce_groups(const at::Tensor& src, const GroupedUpdates& updates,
                         const ScatterOptions& options, const at::Tensor& self = {},
                         at::Tensor* positions = nullptr);

// table[keys], along dim 0.
at::Tensor take_rows(const char* op, const at::Tensor& table, const at::Tensor& keys);

// A 16-bit tensor as float32, in which PyTorch computes with it; any other as it is.
at::Tensor in_math_type(const at::Tensor& tensor);

// Update u pairs the rows a[a_rows[u]] and b[b_rows[u]], of one type and shape.
struct RowPairs {
  at::Tensor a, a_rows, b, b_rows;  // Undefined rows mean u itself.
  // If defined, a permutation of the updates in which equal rows are neighbours. It only saves
  // time.
  at::Tensor order;
  // If defined, it has the shape of a row, and its type is that of the terms, which are then
  // attention × leaky_relu(a + b, slope) instead of a × b.
  at::Tensor attention;
  double slope = 0;
};

// Fills `out`, a new contiguous (count, heads...), with the exact sum of the rounded terms in each
// head's share of a row. A row out of range gives NaN. Beside 16-bit rows `out` may be float32.
void sum_row_pairs(const char* op, const RowPairs& pairs, const at::Tensor& out);

// sum_row_pairs for whole dot products.
at::Tensor dot_rows(const char* op, int64_t count, const at::Tensor& a, const at::Tensor& a_rows,
                    const at::Tensor& b, const at::Tensor& b_rows);

}  // namespace torchops::ops
