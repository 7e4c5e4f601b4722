// Folds the dims of a scatter or take into the (outer, length, inner, width) of a problem.
#pragma once

#include <array>

#include "core/problem/scatter.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// An order of the index's dims, split into outer, length, inner and width. An operand "fits" if the
// kernels can read it in place: one stride walks its rows and one its columns. The order chosen is
// the one that leaves the fewest bytes to copy.
class Folding {
 public:
  // Only the part of an operand that the index reaches counts.
  enum class Side : uint8_t {
    Table,    // has the slots along the scatter dim
    Updates,  // has the index's length there
  };

  // The index is not empty, and outlives this. A take has no `reduce`. Except in a product, a
  // complex element becomes a pair of real ones.
  Folding(const at::Tensor& table, int64_t dim, const at::Tensor& index, const at::Tensor& updates,
          std::optional<ScatterReduce> reduce);

  int64_t width() const;

  // Of the operands that do not fit. A table counts twice, since it is copied in and back out.
  int64_t copied_bytes() const { return copied_bytes_; }

  // Of the table.
  int64_t reached_elements() const { return volume(0, layout_.order.size(), Side::Table); }

  // False if the index is smaller than the table along a dim other than the scatter dim.
  bool reaches_all_of(const at::Tensor& table) const;

  // Empty if the operand does not fit.
  std::optional<Rows> rows(const at::Tensor& operand, Side side) const;

  // Replace an argument that does not fit by a copy that does. An expanded index stays so.
  Rows fit(at::Tensor& operand, Side side) const;
  ScatterIndex fit_index(at::Tensor& index) const;

  at::Tensor reached_part(const at::Tensor& operand, Side side) const;

  // A new tensor that fits, of the shape of reached_part(). torchops.explain counts it as scratch.
  at::Tensor allocate(const at::TensorOptions& options, Side side) const;

 private:
  using Dims = c10::SmallVector<int64_t, 8>;
  struct Layout {
    Dims order;  // without dims of size 1, except the scatter dim
    size_t length_at = 0, width_at = 0;
  };

  void choose_layout(const at::Tensor& table, const at::Tensor& updates, bool widest_only);
  bool has_spread_columns(const at::Tensor& operand, Side side) const;
  bool pays_by_column(std::optional<ScatterReduce> reduce) const;
  bool is_expanded(int64_t d) const;
  int64_t size(int64_t d, Side side) const;
  int64_t volume(size_t begin, size_t end, Side side) const;
  at::DimVector sizes(Side side) const;
  std::optional<int64_t> merged_stride(const at::Tensor& tensor, size_t begin, size_t end,
                                       Side side) const;
  std::optional<ScatterIndex> folded(const at::Tensor& index) const;
  at::Tensor allocate_dense(at::IntArrayRef shape, const at::TensorOptions& options) const;
  Dims by_stride(const at::Tensor& guide) const;
  void split(const Dims& order, size_t width_at);
  int64_t bytes_to_copy(const at::Tensor& table, const at::Tensor& updates) const;

  c10::MaybeOwned<at::Tensor> index_;
  at::IntArrayRef index_sizes_;
  int64_t dim_, slots_;
  int64_t reals_per_element_;
  Layout layout_;
  int64_t copied_bytes_ = 0;
  // For each Side, whether to copy an operand whose columns lie more than a memory sector apart.
  std::array<bool, 2> refuses_spread_{};
};

}  // namespace torchops::ops
