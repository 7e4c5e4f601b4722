#include "ops/scatter/index_selection.h"

#include <numeric>

#include "cpu/scatter/index_keys.h"
#include "cuda/scatter/index_keys.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/int_arrays.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

at::DimVector concrete(c10::SymIntArrayRef sizes) {
  return at::DimVector(C10_AS_INTARRAYREF_SLOW(sizes));
}

at::DimVector sizes_in_order(at::IntArrayRef sizes, at::IntArrayRef order) {
  at::DimVector ordered;
  for (const int64_t d : order) ordered.push_back(sizes[d]);
  return ordered;
}

// Each view costs a small call some of its few microseconds, so those that change nothing are
// skipped.
at::Tensor rearranged(const at::Tensor& tensor, at::IntArrayRef order, at::IntArrayRef sizes) {
  const at::Tensor permuted = std::ranges::is_sorted(order) ? tensor : tensor.permute(order);
  return permuted.sizes() == sizes ? permuted : permuted.reshape(sizes);
}

// Whether rearranged() would copy a tensor of this geometry, which is not empty. Each of `merged`
// is the product of some consecutive dims.
bool rearranging_copies(at::IntArrayRef sizes, at::IntArrayRef strides, at::IntArrayRef order,
                        at::IntArrayRef merged) {
  const auto* d = order.end();
  for (size_t i = merged.size(); i-- > 0;) {
    std::optional<int64_t> next_stride;
    for (int64_t covered = 1; covered < merged[i]; covered *= sizes[*d]) {
      --d;
      if (sizes[*d] == 1) continue;
      if (next_stride && strides[*d] != *next_stride) return true;
      next_stride = strides[*d] * sizes[*d];
    }
  }
  return false;
}

void run_index_keys(const IndexKeysProblem& problem, int32_t* flag, at::Device device) {
  if (device.is_cpu()) {
    if (const auto fault = cpu::index_keys(problem)) raise_index_error(*fault);
    return;
  }
  const CudaCall call(device);
  if constexpr (kWithCuda) {
    cuda::index_keys(problem, flag, call.context());
    call.finish();
  }
}

}  // namespace

IndexedDims::IndexedDims(const char* op, const at::Tensor& table, const OptionalIndices& indices)
    : op(op) {
  int64_t dim = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const at::Tensor index = indices.get(i).value_or(at::Tensor());
    const int64_t covered = index.defined() && is_mask(index) ? index.dim() : 1;
    TORCH_CHECK_INDEX(dim + covered <= table.dim(), op, "(): too many indices for a tensor of ",
                      table.dim(), " dims");
    if (index.defined()) {
      const at::ScalarType type = index.scalar_type();
      TORCH_CHECK_INDEX(is_mask(index) || type == at::kLong || type == at::kInt, op,
                        "(): indices must be int64, int32, uint8 or bool, but got ", type);
      TORCH_CHECK_INDEX(
          !is_mask(index) || index.sym_sizes() == table.sym_sizes().slice(dim, covered), op,
          "(): the mask of shape ", index.sym_sizes(), " does not match self of shape ",
          table.sym_sizes(), " from dim ", dim);
      entries.push_back({dim, index});
    }
    dim += covered;
  }
  TORCH_CHECK_INDEX(!entries.empty(), op, "(): indices must hold at least one tensor");
}

bool IndexedDims::has_mask() const { return std::ranges::any_of(entries, is_mask, &Entry::index); }

void IndexedDims::resolve_masks(at::Device device) {
  decltype(entries) resolved;
  for (const auto& [dim, index] : entries) {
    if (!is_mask(index)) {
      resolved.push_back({dim, index.device() == device ? index : index.to(device)});
      continue;
    }
    // Beside other indices, PyTorch's index_put ignores a 0-d mask, whatever its value.
    if (index.dim() == 0) continue;
    const at::Tensor coordinates = index.nonzero().to(device);
    for (int64_t d = 0; d < index.dim(); ++d)
      resolved.push_back({dim + d, coordinates.select(1, d)});
  }
  TORCH_CHECK_INDEX(!resolved.empty(), op, "(): a 0-d mask takes only one value to set");
  entries = std::move(resolved);
}

bool IndexedDims::contains(int64_t dim) const {
  return std::ranges::find(entries, dim, &Entry::dim) != entries.end();
}

c10::SymDimVector IndexedDims::broadcast_sizes() const {
  c10::SymDimVector sizes(entries[0].index.sym_sizes());
  for (const Entry& entry : c10::ArrayRef<Entry>(entries).slice(1)) {
    try {
      sizes = at::infer_size_symdimvector(sizes, entry.index.sym_sizes());
    } catch (const c10::Error&) {
      TORCH_CHECK_INDEX(false, op, "(): indices of shapes ", c10::SymIntArrayRef(sizes), " and ",
                        entry.index.sym_sizes(), " cannot be broadcast together");
    }
  }
  return sizes;
}

int64_t IndexedDims::sliced_dims_before() const {
  const int64_t first = entries.front().dim;
  return entries.back().dim - first + 1 == std::ssize(entries) ? first : 0;
}

c10::SymDimVector IndexedDims::selected_sizes(const at::Tensor& table) const {
  c10::SymDimVector sizes;
  for (int64_t d = 0; d < table.dim(); ++d) {
    if (!contains(d)) sizes.push_back(table.sym_size(d));
  }
  const c10::SymDimVector broadcast = broadcast_sizes();
  sizes.insert(sizes.begin() + sliced_dims_before(), broadcast.begin(), broadcast.end());
  return sizes;
}

Selection::Selection(const IndexedDims& dims, const at::Tensor& table) {
  sizes_ = concrete(dims.selected_sizes(table));
  broadcast_sizes_ = concrete(dims.broadcast_sizes());
  order_dims(dims, table);
}

void Selection::order_dims(const IndexedDims& dims, const at::Tensor& table) {
  table_order_.resize(table.dim());
  std::iota(table_order_.begin(), table_order_.end(), 0);
  if (dims.entries.size() > 1) {
    std::ranges::sort(table_order_, {}, [&](int64_t d) { return std::pair(-table.stride(d), d); });
  }
  const auto is_indexed = [&](int64_t d) { return dims.contains(d); };
  lead_ = std::ranges::find_if(table_order_, is_indexed) - table_order_.begin();
  merged_ = std::find_if(table_order_.rbegin(), table_order_.rend(), is_indexed).base() -
            table_order_.begin() - lead_;

  // The selection follows the table's order, with the broadcast dims first in the scatter dim.
  const int64_t before = dims.sliced_dims_before();
  const int64_t broadcast_rank = std::ssize(broadcast_sizes_);
  for (int64_t i = 0; i < table.dim(); ++i) {
    const int64_t d = table_order_[i];
    if (i == lead_) {
      for (int64_t b = 0; b < broadcast_rank; ++b) selected_order_.push_back(before + b);
      slot_sizes_.push_back(1);
      update_sizes_.push_back(c10::multiply_integers(broadcast_sizes_));
    }
    if (i < lead_ || i >= lead_ + merged_) {
      slot_sizes_.push_back(1);
      update_sizes_.push_back(1);
    }
    slot_sizes_.back() *= table.size(d);
    if (is_indexed(d)) continue;
    update_sizes_.back() *= table.size(d);
    const int64_t sliced =
        d - std::ranges::count_if(dims.entries, [&](const auto& entry) { return entry.dim < d; });
    selected_order_.push_back(sliced < before ? sliced : sliced + broadcast_rank);
  }
}

void Selection::compute_keys(IndexedDims dims, const at::Tensor& table) {
  const int64_t updates = update_sizes_[lead_];
  const bool wide = slot_sizes_[lead_] > INT32_MAX;
  if (updates > 0) expect_scratch(updates * (wide ? 8 : 4), table.device());
  // One more element holds the fault flag.
  const at::Tensor keys =
      allocate_tensor({updates + 1}, wide ? at::kLong : at::kInt, table.device());
  std::vector<int64_t> strides(update_sizes_.size(), 0);
  strides[lead_] = 1;
  index_ = keys.as_strided(update_sizes_, strides);
  if (updates == 0) return;
  for (const auto& entry : dims.entries) {
    TORCH_CHECK_INDEX(table.size(entry.dim) > 0, dims.op,
                      "(): every index is out of range, because dim ", entry.dim, " has size 0");
  }
  if (explain_only({"keys", table.is_cpu() ? 0 : 1, static_cast<int64_t>(keys.nbytes())})) return;

  IndexKeysProblem problem;
  problem.op = dims.op;
  problem.updates = updates;
  problem.keys = keys.mutable_data_ptr();
  problem.wide = wide;
  auto* flag = static_cast<int32_t*>(problem.keys) + updates * (wide ? 2 : 1);
  if (!table.is_cpu()) fault_flag_ = flag;

  const int64_t sliced_volume = updates / c10::multiply_integers(broadcast_sizes_);
  int64_t run = sliced_volume;
  for (int64_t i = 0; i < merged_; ++i) {
    const int64_t d = table_order_[lead_ + i];
    KeyedDim& keyed = problem.dims[problem.dim_count++];
    keyed.size = table.size(d);
    auto* entry = std::ranges::find(dims.entries, d, &IndexedDims::Entry::dim);
    if (entry != dims.entries.end()) {
      keyed.coordinates = broadcast_ints(entry->index, broadcast_sizes_, sliced_volume);
    } else {
      run /= keyed.size;
      keyed.coordinates = {{}, run, keyed.size};
    }
    if (problem.dim_count == IndexKeysProblem::kMaxDims || i == merged_ - 1) {
      run_index_keys(problem, flag, table.device());
      problem.dim_count = 0;
      problem.continues = true;
    }
  }
}

at::Tensor Selection::to_slots(const at::Tensor& table) const {
  return rearranged(table, table_order_, slot_sizes_);
}

at::Tensor Selection::to_updates(const at::Tensor& values) const {
  return rearranged(values.sizes() == sizes() ? values : values.expand(sizes_), selected_order_,
                    update_sizes_);
}

bool Selection::copies_table(const at::Tensor& table) const {
  return rearranging_copies(table.sizes(), table.strides(), table_order_, slot_sizes_);
}

bool Selection::copies_values(const at::Tensor& values) const {
  return rearranging_copies(sizes_, broadcast_strides(values, sizes_), selected_order_,
                            update_sizes_);
}

void Selection::copy_from_slots(const at::Tensor& table, const at::Tensor& slots) const {
  const at::Tensor ordered = table.permute(table_order_);
  ordered.copy_(slots.view(ordered.sizes()));
}

at::Tensor Selection::from_updates(const at::Tensor& updates) const {
  std::vector<int64_t> inverse(selected_order_.size());
  for (int64_t i = 0; i < std::ssize(inverse); ++i) inverse[selected_order_[i]] = i;
  return updates.reshape(sizes_in_order(sizes_, selected_order_)).permute(inverse);
}

}  // namespace torchops::ops
