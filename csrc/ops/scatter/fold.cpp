#include "ops/scatter/fold.h"

#include <limits>

#include "ops/runtime/int_arrays.h"
#include "ops/runtime/rearrange.h"
#include "ops/runtime/rearrange_thresholds.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {

Folding::Folding(const at::Tensor& table, int64_t dim, const at::Tensor& index,
                 const at::Tensor& updates, std::optional<ScatterReduce> reduce)
    : index_(c10::MaybeOwned<at::Tensor>::borrowed(index)),
      index_sizes_(index.sizes()),
      dim_(dim),
      slots_(table.dim() == 0 ? 1 : table.size(dim)),
      reals_per_element_(reduce != ScatterReduce::Prod && table.is_complex() ? 2 : 1) {
  choose_layout(table, updates, /*widest_only=*/false);

  // A large operand whose rows are strewn over memory, such as a (features, points) matrix, is
  // several times faster to treat column by column, or else to transpose first.
  const int64_t elements = index.numel();
  if (elements < thresholds::kRearrangeMinElements) return;
  const bool may_copy_table =
      reached_elements() <= thresholds::kRearrangeMaxTablePerUpdate * elements;
  if (has_spread_columns(updates, Side::Updates) ||
      (may_copy_table && has_spread_columns(table, Side::Table))) {
    refuses_spread_ = {may_copy_table, true};
    choose_layout(table, updates, /*widest_only=*/!pays_by_column(reduce));
  }
}

bool Folding::has_spread_columns(const at::Tensor& operand, Side side) const {
  const size_t rank = layout_.order.size();
  const int64_t stride = merged_stride(operand, layout_.width_at, rank, side).value_or(1);
  return std::min(stride, volume(layout_.width_at, rank, side)) * operand.element_size() >
         kSectorBytes;
}

bool Folding::pays_by_column(std::optional<ScatterReduce> reduce) const {
  if (!reduce) return true;
  // The other reductions need the updates in order, which is cheaper to find once for whole rows.
  using enum ScatterReduce;
  if (reduce != Sum && reduce != Mean && reduce != Amax && reduce != Amin) return false;
  const int64_t slots = volume(layout_.length_at, layout_.width_at, Side::Table);
  const int64_t columns = volume(0, layout_.order.size(), Side::Table) / slots;
  return index_->is_cpu() || (slots * reals_per_element_ <= thresholds::kByColumnMaxSlots &&
                              columns >= thresholds::kByColumnMinColumns);
}

void Folding::choose_layout(const at::Tensor& table, const at::Tensor& updates, bool widest_only) {
  Layout best;
  copied_bytes_ = 0;
  int64_t least = std::numeric_limits<int64_t>::max();
  const auto needs_no_copy = [&](const Dims& order, size_t width_at) {
    split(order, width_at);
    const int64_t bytes = bytes_to_copy(table, updates);
    if (bytes > 0 && bytes < least) {
      least = bytes;
      best = layout_;
    }
    return bytes == 0;
  };
  for (const at::Tensor* guide : {&table, &updates}) {
    const Dims order = by_stride(*guide);
    // First choice: every dim along which the index is expanded becomes part of the width.
    Dims widest;
    for (const int64_t d : order) {
      if (!is_expanded(d)) widest.push_back(d);
    }
    const size_t row_dims = widest.size();
    for (const int64_t d : order) {
      if (is_expanded(d)) widest.push_back(d);
    }
    if (needs_no_copy(widest, row_dims)) return;
    if (widest_only) continue;
    // Otherwise only the trailing expanded dims do. The rest count as rows, with index stride 0.
    size_t trailing = order.size();
    while (is_expanded(order[trailing - 1])) --trailing;
    for (; trailing <= order.size(); ++trailing) {
      if (needs_no_copy(order, trailing)) return;
    }
  }
  layout_ = std::move(best);
  copied_bytes_ = least;
}

bool Folding::is_expanded(int64_t d) const { return d != dim_ && index_->strides()[d] == 0; }

int64_t Folding::size(int64_t d, Side side) const {
  if (d == dim_ && side == Side::Table) return slots_;
  return index_sizes_.empty() ? 1 : index_sizes_[d];
}

int64_t Folding::volume(size_t begin, size_t end, Side side) const {
  int64_t product = 1;
  for (size_t i = begin; i < end; ++i) product *= size(layout_.order[i], side);
  return product;
}

at::DimVector Folding::sizes(Side side) const {
  at::DimVector shape(std::max<int64_t>(index_->dim(), 1));
  for (int64_t d = 0; d < std::ssize(shape); ++d) shape[d] = size(d, side);
  return shape;
}

int64_t Folding::width() const {
  return volume(layout_.width_at, layout_.order.size(), Side::Table) * reals_per_element_;
}

bool Folding::reaches_all_of(const at::Tensor& table) const {
  return reached_elements() == table.numel();
}

// The index's dims, from the largest stride in `guide` to the smallest; ties keep their order.
Folding::Dims Folding::by_stride(const at::Tensor& guide) const {
  Dims order;
  const at::IntArrayRef strides = guide.strides();
  for (int64_t d = 0; d < std::max<int64_t>(index_->dim(), 1); ++d) {
    if (d != dim_ && size(d, Side::Updates) == 1) continue;
    const auto* smaller =
        std::ranges::find_if(order, [&](int64_t earlier) { return strides[earlier] < strides[d]; });
    order.insert(order.begin() + (smaller - order.begin()), d);
  }
  return order;
}

void Folding::split(const Dims& order, size_t width_at) {
  layout_.order = order;
  layout_.length_at = std::ranges::find(order, dim_) - order.begin();
  layout_.width_at = width_at;
}

int64_t Folding::bytes_to_copy(const at::Tensor& table, const at::Tensor& updates) const {
  const size_t rank = layout_.order.size();
  int64_t bytes = 0;
  if (!folded(*index_)) {
    const auto row_dims = at::IntArrayRef(layout_.order).slice(0, layout_.width_at);
    if (std::ranges::any_of(row_dims, [&](int64_t d) { return is_expanded(d); })) {
      return std::numeric_limits<int64_t>::max();
    }
    bytes += volume(0, layout_.width_at, Side::Updates) * index_->element_size();
  }
  if (!rows(table, Side::Table)) bytes += 2 * volume(0, rank, Side::Table) * table.element_size();
  if (!rows(updates, Side::Updates)) bytes += volume(0, rank, Side::Updates) * table.element_size();
  return bytes;
}

// The one stride that walks the dims order[begin, end); 1 if they hold one element.
std::optional<int64_t> Folding::merged_stride(const at::Tensor& tensor, size_t begin, size_t end,
                                              Side side) const {
  const at::IntArrayRef strides = tensor.strides();
  int64_t stride = 1;
  int64_t elements = 1;
  for (size_t i = end; i-- > begin;) {
    const int64_t d = layout_.order[i];
    const int64_t count = size(d, side);
    if (count == 1) continue;
    if (elements == 1) stride = strides[d];
    if (strides[d] != stride * elements) return std::nullopt;
    elements *= count;
  }
  return stride;
}

std::optional<Rows> Folding::rows(const at::Tensor& operand, Side side) const {
  const size_t width_at = layout_.width_at;
  const auto row_stride = merged_stride(operand, 0, width_at, side);
  const auto column_stride = merged_stride(operand, width_at, layout_.order.size(), side);
  if (!row_stride || !column_stride || operand.is_conj() || operand.is_neg()) return std::nullopt;
  if (reals_per_element_ == 2 && *column_stride != 1) return std::nullopt;
  if (refuses_spread_[static_cast<size_t>(side)] && has_spread_columns(operand, side)) {
    return std::nullopt;
  }
  // The stride of a single row is never used. Giving it the width lets alignment checks pass.
  const bool lone = volume(0, width_at, side) == 1;
  // Rows serves inputs and outputs alike; kernels write only through `out`.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  return Rows{const_cast<void*>(operand.const_data_ptr()),
              lone ? width() : *row_stride * reals_per_element_, *column_stride};
}

std::optional<ScatterIndex> Folding::folded(const at::Tensor& index) const {
  const auto& [order, length_at, width_at] = layout_;
  const auto outer_stride = merged_stride(index, 0, length_at, Side::Updates);
  const auto inner_stride = merged_stride(index, length_at + 1, width_at, Side::Updates);
  if (!outer_stride || !inner_stride || index.is_neg()) return std::nullopt;
  const int64_t outer = volume(0, length_at, Side::Updates);
  const int64_t length = size(dim_, Side::Updates);
  const int64_t inner = volume(length_at + 1, width_at, Side::Updates);
  return ScatterIndex{.values = int_array(index),
                      .outer = outer,
                      .length = length,
                      .inner = inner,
                      .outer_stride = outer == 1 ? 0 : *outer_stride,
                      .length_stride = length == 1 ? 1 : index.strides()[dim_],
                      .inner_stride = inner == 1 ? 0 : *inner_stride,
                      .slots = slots_};
}

at::Tensor Folding::reached_part(const at::Tensor& operand, Side side) const {
  return operand.dim() == 0 ? operand.view({1})
                            : operand.as_strided(sizes(side), operand.strides());
}

at::Tensor Folding::allocate_dense(at::IntArrayRef shape, const at::TensorOptions& options) const {
  std::vector<int64_t> strides(shape.size(), 1);
  int64_t elements = 1;
  for (size_t i = layout_.order.size(); i-- > 0;) {
    strides[layout_.order[i]] = elements;
    elements *= shape[layout_.order[i]];
  }
  const auto bytes = elements * static_cast<int64_t>(options.dtype().itemsize());
  explain_only({"copy", options.device().is_cpu() ? 0 : 1, bytes});
  return at::empty_strided(shape, strides, options);
}

at::Tensor Folding::allocate(const at::TensorOptions& options, Side side) const {
  return allocate_dense(sizes(side), options);
}

Rows Folding::fit(at::Tensor& operand, Side side) const {
  if (const std::optional<Rows> fitted = rows(operand, side)) return *fitted;
  operand = rearrange(allocate(operand.options(), side), reached_part(operand, side));
  return fit(operand, side);
}

ScatterIndex Folding::fit_index(at::Tensor& index) const {
  if (const std::optional<ScatterIndex> fitted = folded(index)) return *fitted;
  at::DimVector stored = sizes(Side::Updates);
  for (size_t i = layout_.width_at; i < layout_.order.size(); ++i) stored[layout_.order[i]] = 1;
  const at::Tensor values = reached_part(index, Side::Updates);
  index =
      allocate_dense(stored, index.options()).copy_(values.as_strided(stored, values.strides()));
  return fit_index(index);
}

}  // namespace torchops::ops
