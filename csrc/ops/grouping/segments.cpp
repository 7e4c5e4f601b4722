#include "ops/grouping/segments.h"

#include "cpu/group/offsets.h"
#include "cpu/scatter/scatter.h"
#include "cpu/segment/dot_rows.h"
#include "cuda/group/edges.h"
#include "cuda/group/offsets.h"
#include "cuda/scatter/scatter.h"
#include "cuda/segment/dot_rows.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/index_error.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops {
namespace {

at::Tensor allocate_group_rows(const at::Tensor& like, int64_t rows, at::ScalarType type) {
  at::DimVector sizes(like.sizes());
  sizes[0] = rows;
  return allocate_tensor(sizes, type, like.device());
}

at::Tensor cleared_group_fault(const at::Tensor& like) {
  return at::zeros({1}, like.options().dtype(at::kInt));
}

void raise_group_fault(const std::optional<IndexFault>& fault) {
  if (fault) raise_index_error(*fault);
}

std::array<GroupedIndex, 2> count_edges_on_cuda(const char* op, const at::Tensor& edges,
                                                std::array<int64_t, 2> sizes) {
  CudaCall call(edges.device());
  const auto ints = [&](int64_t size) { return allocate_tensor({size}, at::kInt, edges.device()); };
  const int64_t count = edges.size(1);
  const at::Tensor fault = ints(1);
  std::array<GroupedIndex, 2> sides;
  cuda::EdgesProblem graph{op, static_cast<int32_t>(count), {}, fault.mutable_data_ptr<int32_t>()};
  for (int end = 0; end < 2; ++end) {
    const GroupedIndex& side = sides[end] = {ints(sizes[end] + 1), ints(count), fault, ints(count)};
    graph.ends[end] = {.nodes = edges.const_data_ptr<int64_t>() + end * edges.stride(0),
                       .stride = edges.stride(1),
                       .size = static_cast<int32_t>(sizes[end]),
                       .offsets = side.offsets.mutable_data_ptr<int32_t>(),
                       .keys = side.keys.mutable_data_ptr<int32_t>(),
                       .order = side.order.mutable_data_ptr<int32_t>()};
  }
  if constexpr (kWithCuda) {
    cuda::group_edges(graph, call.scratch(cuda::edges_scratch_bytes(call.context())),
                      call.context());
  }
  call.finish();
  return sides;
}

}  // namespace

GroupedIndex group_index(const char* op, const at::Tensor& index, int64_t size) {
  const ScatterIndex flat = flat_index(index, index.numel(), size);
  const at::ScalarType type = needs_wide_groups(flat) ? at::kLong : at::kInt;
  GroupedIndex grouped{.offsets = allocate_tensor({size + 1}, type, index.device()),
                       .keys = allocate_tensor({flat.length}, type, index.device()),
                       .fault = cleared_group_fault(index),
                       .order = allocate_tensor({flat.length}, type, index.device())};
  void* offsets = grouped.offsets.mutable_data_ptr();
  void* order = grouped.order.mutable_data_ptr();
  if (index.is_cpu()) {
    raise_group_fault(cpu::group_updates(op, flat, offsets, order));
    grouped.keys.copy_(index);
    return grouped;
  }
  CudaCall call(index.device());
  if constexpr (kWithCuda) {
    auto* flag = grouped.fault.mutable_data_ptr<int32_t>();
    if (flat.length > 0 && size > 0) {
      cuda::group_updates(op, flat, offsets, order, flag,
                          call.scratch(grouping_scratch_bytes(flat)), call.context());
    } else {
      grouped.offsets.zero_();
      grouped.order.zero_();
      if (flat.length > 0) cuda::check_index(op, flat, 0, flag, call.context());
    }
  }
  // Narrowing must not wrap a bad index into range.
  grouped.keys.copy_(index.element_size() > grouped.keys.element_size() ? index.clamp(-1, size)
                                                                        : index);
  call.finish();
  return grouped;
}

std::array<GroupedIndex, 2> group_edges(const char* op, const at::Tensor& edges,
                                        std::array<int64_t, 2> sizes) {
  if (edges.is_cuda() && edges.scalar_type() == at::kLong &&
      std::max({edges.size(1), sizes[0], sizes[1]}) <= cuda::kMaxCountedEdges) {
    return count_edges_on_cuda(op, edges, sizes);
  }
  std::array sides{group_index(op, edges[0], sizes[0]), group_index(op, edges[1], sizes[1])};
  sides[1].fault = sides[0].fault.bitwise_or_(sides[1].fault);
  return sides;
}

GroupedIndex group_offsets(const char* op, const at::Tensor& offsets, int64_t count,
                           bool open_ends) {
  const at::Tensor values = offsets.contiguous();
  OffsetsProblem problem{.op = op,
                         .values = optional_int_array(values),
                         .rows = values.numel() / values.size(-1),
                         .length = values.size(-1),
                         .count = count,
                         .open_ends = open_ends};
  problem.wide = needs_wide_groups(flat_index({}, problem.updates(), problem.groups()));
  const at::ScalarType type = problem.wide ? at::kLong : at::kInt;
  GroupedIndex grouped{.offsets = allocate_tensor({problem.groups() + 1}, type, values.device()),
                       .keys = allocate_tensor({problem.updates()}, type, values.device()),
                       .fault = cleared_group_fault(values),
                       .order = {}};
  problem.offsets = grouped.offsets.mutable_data_ptr();
  problem.keys = grouped.keys.mutable_data_ptr();
  if (values.is_cpu()) {
    raise_group_fault(cpu::group_offsets(problem));
    return grouped;
  }
  const CudaCall call(values.device());
  if constexpr (kWithCuda) {
    cuda::group_offsets(problem, grouped.fault.mutable_data_ptr<int32_t>(), call.context());
  }
  call.finish();
  return grouped;
}

void check_source_rows(const char* op, GroupedUpdates& updates, int64_t rows) {
  if (!updates.source_rows.defined() || updates.count == 0) return;
  const ScatterIndex sources = flat_index(updates.source_rows, updates.count, rows);
  if (updates.source_rows.is_cpu()) {
    raise_group_fault(cpu::check_index(op, sources, 0));
    return;
  }
  const CudaCall call(updates.source_rows.device());
  if (!updates.fault.defined()) updates.fault = cleared_group_fault(updates.source_rows);
  if constexpr (kWithCuda) {
    cuda::check_index(op, sources, 0, updates.fault.mutable_data_ptr<int32_t>(), call.context());
  }
  call.finish();
}

void check_updates(const char* op, GroupedUpdates& updates, int64_t rows) {
  const IntArray offsets = optional_int_array(updates.offsets);
  const int64_t offset_count = updates.offsets.numel();
  if (updates.offsets.is_cpu()) {
    raise_group_fault(cpu::check_offsets(op, offsets, offset_count, updates.count));
  } else {
    const CudaCall call(updates.offsets.device());
    // An earlier flag may belong to a GroupedIndex that is used again.
    updates.fault =
        updates.fault.defined() ? updates.fault.clone() : cleared_group_fault(updates.offsets);
    if constexpr (kWithCuda) {
      if (offset_count > 0) {
        cuda::check_offsets(op, offsets, offset_count, updates.count,
                            updates.fault.mutable_data_ptr<int32_t>(), call.context());
      }
    }
    call.finish();
  }
  check_source_rows(op, updates, rows);
}

ScatterProblem problem_of(const GroupedUpdates& updates, const ScatterOptions& options,
                          const at::Tensor& out) {
  const bool as_real = out.is_complex() && options.reduce != ScatterReduce::Prod;
  const int64_t width = out.numel() / out.size(0) * (as_real ? 2 : 1);
  const bool has_fault = !out.is_cpu() && updates.fault.defined();
  return {.op = options.op,
          .dtype = dtype_of(options.op,
                            as_real ? c10::toRealValueType(out.scalar_type()) : out.scalar_type()),
          .reduce = options.reduce,
          .include_self = options.include_self,
          .width = width,
          .index = flat_index({}, updates.count, out.size(0)),
          .groups = {optional_int_array(updates.offsets), optional_int_array(updates.order)},
          .src = {},
          .self = {},
          .out = {out.mutable_data_ptr(), width, 1},
          .prior_fault = has_fault ? updates.fault.const_data_ptr<int32_t>() : nullptr,
          .source_rows = optional_int_array(updates.source_rows),
          .weights = updates.weights.defined() ? updates.weights.const_data_ptr() : nullptr};
}

at::Tensor reduce_groups(const at::Tensor& src, const GroupedUpdates& updates,
                         const ScatterOptions& options, const at::Tensor& self,
                         at::Tensor* positions) {
  dtype_of(options.op, src.scalar_type());  // An empty call refuses the same types.
  const int64_t groups = updates.offsets.numel() - 1;
  at::Tensor out = allocate_group_rows(src, groups, src.scalar_type());
  if (positions != nullptr) *positions = allocate_group_rows(src, groups, at::kLong);
  if (updates.count == 0 || out.numel() == 0) {
    if (positions != nullptr) positions->fill_(updates.count);
    return self.defined() ? out.copy_(self) : out.zero_();
  }
  const bool as_real = options.reduce != ScatterReduce::Prod;
  const RowMatrix terms(src, as_real);
  const RowMatrix start(self, as_real);
  ScatterProblem problem = problem_of(updates, options, out);
  problem.src = terms.rows();
  problem.self = start.rows();
  if (positions != nullptr) problem.positions = positions->mutable_data_ptr<int64_t>();
  run_scatter(problem, src.device());
  return out;
}

at::Tensor take_rows(const char* op, const at::Tensor& table, const at::Tensor& keys) {
  const RowMatrix matrix(table, /*as_real=*/true);
  const DType dtype = matrix.dtype(op);
  at::Tensor out = allocate_group_rows(table, keys.numel(), table.scalar_type());
  if (out.numel() == 0) return out;
  run_take({.op = op,
            .dtype = dtype,
            .width = matrix.width(),
            .index = flat_index(keys, keys.numel(), table.size(0)),
            .table = matrix.rows(),
            .out = {out.mutable_data_ptr(), matrix.width(), 1}},
           table.device());
  return out;
}

at::Tensor in_math_type(const at::Tensor& tensor) {
  return tensor.element_size() == 2 ? tensor.to(at::kFloat) : tensor;
}

void sum_row_pairs(const char* op, const RowPairs& pairs, const at::Tensor& out) {
  const RowMatrix left(pairs.a, /*as_real=*/false);
  const RowMatrix right(pairs.b, /*as_real=*/false);
  if (out.numel() == 0 || left.width() == 0) {
    out.zero_();
    return;
  }
  const bool is_score = pairs.attention.defined();
  const at::Tensor attention = is_score ? in_math_type(pairs.attention).contiguous() : at::Tensor();
  const int64_t heads = out.numel() / out.size(0);
  const DotProblem problem{.dtype = left.dtype(op),
                           .count = out.size(0),
                           .heads = heads,
                           .channels = left.width() / heads,
                           .a = {left.rows(), optional_int_array(pairs.a_rows), pairs.a.size(0)},
                           .b = {right.rows(), optional_int_array(pairs.b_rows), pairs.b.size(0)},
                           .order = optional_int_array(pairs.order),
                           .attention = is_score ? attention.const_data_ptr() : nullptr,
                           .slope = pairs.slope,
                           .has_wide_terms = is_score && pairs.attention.dtype() != pairs.a.dtype(),
                           .has_wide_result = out.dtype() != pairs.a.dtype(),
                           .out = out.mutable_data_ptr()};
  if (out.is_cpu()) return cpu::dot_rows(problem);
  const CudaCall call(out.device());
  if constexpr (kWithCuda) cuda::dot_rows(problem, call.context());
}

at::Tensor dot_rows(const char* op, int64_t count, const at::Tensor& a, const at::Tensor& a_rows,
                    const at::Tensor& b, const at::Tensor& b_rows) {
  at::Tensor out = allocate_tensor({count}, a.scalar_type(), a.device());
  sum_row_pairs(op, {a, a_rows, b, b_rows, {}, {}}, out);
  return out;
}

}  // namespace torchops::ops
