// The elements that `table[indices]` selects, as a scatter along one dim.
#pragma once

#include "ops/scatter/scatter.h"

namespace torchops::ops {

inline bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

inline at::DimVector broadcast_strides(const at::Tensor& tensor, at::IntArrayRef sizes) {
  return at::inferExpandGeometry_dimvector(tensor.sizes(), tensor.strides(), sizes).strides;
}

// The dims of a table that are indexed, each with its index tensor or mask. Accepts symbolic sizes.
struct IndexedDims {
  struct Entry {
    int64_t dim;  // the first one, for a mask
    at::Tensor index;
  };

  // Checks the indices' number, dtypes and devices, and the masks' shapes.
  IndexedDims(const char* op, const at::Tensor& table, const OptionalIndices& indices);

  bool has_mask() const;

  // Leaves one integer tensor on `device` for each indexed dim. Waits for the GPU if a mask is
  // there.
  void resolve_masks(at::Device device);

  // The functions below need has_mask() to be false.

  bool contains(int64_t dim) const;
  c10::SymDimVector broadcast_sizes() const;
  // How many sliced dims come before the broadcast ones in `table[indices]`. By NumPy's rule, none
  // unless the indexed dims are adjacent.
  int64_t sliced_dims_before() const;
  c10::SymDimVector selected_sizes(const at::Tensor& table) const;

  const char* op;
  c10::SmallVector<Entry, 4> entries;
};

// The table's dims are put in memory order. Those from the first indexed one to the last then
// merge into the scatter dim, so that a dense table of any layout is used where it lies.
class Selection {
 public:
  // `dims` has no masks.
  Selection(const IndexedDims& dims, const at::Tensor& table);

  // Checks the indices' values, and fills index() and fault_flag().
  void compute_keys(IndexedDims dims, const at::Tensor& table);

  // The shape of `table[indices]`.
  at::IntArrayRef sizes() const { return sizes_; }

  // The arguments of the scatter or take.
  int64_t dim() const { return lead_; }
  const at::Tensor& index() const { return index_; }
  const int32_t* fault_flag() const { return fault_flag_; }
  // A view if the strides allow one, else a copy.
  at::Tensor to_slots(const at::Tensor& table) const;
  at::Tensor to_updates(const at::Tensor& values) const;
  bool copies_table(const at::Tensor& table) const;
  bool copies_values(const at::Tensor& values) const;

  // The inverses of to_slots() and to_updates().
  void copy_from_slots(const at::Tensor& table, const at::Tensor& slots) const;
  at::Tensor from_updates(const at::Tensor& updates) const;

 private:
  void order_dims(const IndexedDims& dims, const at::Tensor& table);

  at::DimVector sizes_, broadcast_sizes_;
  at::DimVector table_order_, selected_order_;
  int64_t lead_ = 0, merged_ = 0;  // dims of the table before the scatter dim, and within it
  at::DimVector slot_sizes_, update_sizes_;
  at::Tensor index_;
  const int32_t* fault_flag_ = nullptr;
};

}  // namespace torchops::ops
