// Reductions over updates that are grouped beforehand, for CPU and CUDA tensors below autograd.
// None waits for the GPU. `op` is a static string that names the caller in errors.
#pragma once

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

// For each of `count` updates u, the exact sum over the row of round(a[a_rows[u]] × b[b_rows[u]]).
// Undefined rows mean u itself; a row out of range gives NaN. `order`, if defined, is a permutation
// of the updates in which equal rows are neighbours, and only saves time.
at::Tensor dot_rows(const char* op, int64_t count, const at::Tensor& a, const at::Tensor& a_rows,
                    const at::Tensor& b, const at::Tensor& b_rows, const at::Tensor& order = {});

}  // namespace torchops::ops
