#include "ops/assign/fold.h"

#include <bit>

namespace torchops::ops {
namespace {

// A dim of the target along which keys differ.
struct KeyDim {
  int64_t size, target_stride;
  int64_t* key_stride;
};

bool is_assigned_column(const AssignedDim& dim) {
  return dim.target_stride != 0 &&
         std::ranges::all_of(dim.index_strides, [](int64_t stride) { return stride == 0; });
}

// `dims` run from the innermost outward.
template <typename Dims, typename Stride>
bool fill_map(StridedMap& map, const Dims& dims, Stride stride) {
  StridedMap::Builder builder(map);
  return std::ranges::all_of(
      dims, [&](const auto& dim) { return builder.add(dim.size, std::invoke(stride, dim)); });
}

// Puts the columns in the order of the target's memory, and counts the first dim in the widest
// units that every row allows.
void choose_units(AssignedDims& columns, const AssignedDims& rows, AssignProblem& problem) {
  std::ranges::sort(columns, {}, &AssignedDim::target_stride);
  const int64_t element = problem.unit_bytes = size_of(problem.dtype);
  AssignedDim run{1, element, element};
  const auto continues_run = [&](const AssignedDim& dim) {
    return dim.target_stride == run.size * element &&
           (problem.source == nullptr || dim.source_stride == dim.target_stride);
  };
  auto* rest = columns.begin();
  for (; rest != columns.end() && continues_run(*rest); ++rest) run.size *= rest->size;
  if (run.size == 1) return;
  columns.erase(columns.begin(), rest);

  int64_t offsets = AssignProblem::kMaxUnitBytes | run.size * element |
                    std::bit_cast<intptr_t>(problem.target) |
                    std::bit_cast<intptr_t>(problem.source);
  for (const AssignedDim& dim : rows) offsets |= dim.target_stride | dim.source_stride;
  for (const AssignedDim& dim : columns) offsets |= dim.target_stride | dim.source_stride;
  for (const AssignIndex& index : problem.indices) offsets |= index.target_stride;
  const int64_t unit = offsets & -offsets;
  problem.unit_bytes = static_cast<int>(unit);
  columns.insert(columns.begin(), {run.size * element / unit, unit, unit});
}

// Numbers the keys in the order of the target's memory.
bool fold_keys(const AssignedDims& rows, const AssignedDims& columns, AssignProblem& problem) {
  c10::SmallVector<int64_t, 8> row_strides(rows.size(), 0);
  std::array<int64_t, AssignProblem::kMaxIndices> index_strides{};
  c10::SmallVector<KeyDim, 8> dims;
  for (size_t d = 0; d < rows.size(); ++d) {
    const AssignedDim& row = rows[d];
    if (row.target_stride != 0) dims.push_back({row.size, row.target_stride, &row_strides[d]});
  }
  for (int k = 0; k < problem.index_count; ++k) {
    const AssignIndex& index = problem.indices[k];
    if (index.slots > 1) dims.push_back({index.slots, index.target_stride, &index_strides.at(k)});
  }
  std::ranges::sort(dims, {}, &KeyDim::target_stride);
  for (const KeyDim& dim : dims) {
    *dim.key_stride = problem.keys;
    problem.keys *= dim.size;
  }
  if (problem.keys > INT32_MAX) return false;
  for (int k = 0; k < problem.index_count; ++k) {
    problem.indices[k].key_stride = static_cast<uint32_t>(index_strides.at(k));
  }
  for (const AssignedDim& column : columns) {
    if (dims.empty() || column.target_stride < dims.front().target_stride) {
      problem.inner_columns *= column.size;
    }
  }
  return fill_map(problem.target_of_key, dims, &KeyDim::target_stride) &&
         fill_map(problem.key_of_update, rows,
                  [&](const AssignedDim& row) { return row_strides[&row - rows.data()]; });
}

bool fold_assigned_index(const AssignedDims& rows, int k, AssignIndex& index) {
  int64_t positions = 1;
  return fill_map(index.offset_of_update, rows,
                  [&](const AssignedDim& row) { return row.index_strides.at(k); }) &&
         fill_map(index.position_of_update, rows, [&](const AssignedDim& row) {
           return row.index_strides.at(k) == 0 ? 0 : std::exchange(positions, positions * row.size);
         });
}

}  // namespace

int64_t independent_slices(const AssignedDims& dims) {
  int64_t slices = 1;
  for (const AssignedDim& dim : dims) {
    if (dim.size > 1 && dim.target_stride == 0) break;
    if (!is_assigned_column(dim)) slices *= dim.size;
  }
  return slices;
}

bool fold_assignment(const AssignedDims& dims, AssignProblem& problem) {
  const int64_t element = size_of(problem.dtype);
  if ((std::bit_cast<intptr_t>(problem.target) | std::bit_cast<intptr_t>(problem.source)) %
          element !=
      0) {
    return false;
  }
  for (AssignIndex& index : problem.indices) index.target_stride *= element;
  // Updates keep the caller's order, which says which of them is last.
  AssignedDims rows;
  AssignedDims columns;
  for (size_t d = dims.size(); d-- > 0;) {
    AssignedDim dim = dims[d];
    if (dim.size == 1) continue;
    dim.target_stride *= element;
    dim.source_stride *= element;
    problem.order_matters |= dim.target_stride == 0 && dim.source_stride != 0;
    (is_assigned_column(dim) ? columns : rows).push_back(dim);
  }
  choose_units(columns, rows, problem);
  for (const AssignedDim& row : rows) problem.updates *= row.size;
  for (const AssignedDim& column : columns) problem.columns *= column.size;
  if (problem.updates > INT32_MAX / problem.columns) return false;

  for (int k = 0; k < problem.index_count; ++k) {
    if (!fold_assigned_index(rows, k, problem.indices[k])) return false;
  }
  return fold_keys(rows, columns, problem) &&
         fill_map(problem.target_of_update, rows, &AssignedDim::target_stride) &&
         fill_map(problem.source_of_update, rows, &AssignedDim::source_stride) &&
         fill_map(problem.target_of_column, columns, &AssignedDim::target_stride) &&
         fill_map(problem.source_of_column, columns, &AssignedDim::source_stride);
}

}  // namespace torchops::ops
