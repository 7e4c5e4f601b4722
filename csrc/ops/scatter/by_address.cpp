#include "ops/scatter/by_address.h"

#include <numeric>

#include "cpu/scatter/index_keys.h"
#include "cuda/scatter/row_addresses.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/routing.h"
#include "ops/scatter/launch.h"
#include "ops/scatter/passes.h"

namespace torchops::ops {
namespace {

at::Tensor write_row_addresses(const RowAddresses& addresses, int64_t bytes, at::Device device) {
  if (explain_only({"keys", device.is_cpu() ? 0 : 2, bytes})) return {};
  if (device.is_cpu()) {
    if (const auto fault = cpu::row_addresses(addresses)) raise_index_error(*fault);
    return {};
  }
  const CudaCall call(device);
  at::Tensor flag = allocate_tensor({1}, at::kInt, device);
  if constexpr (kWithCuda) {
    cuda::row_addresses(addresses, flag.mutable_data_ptr<int32_t>(), call.context());
  }
  call.finish();
  return flag;
}

// An operand as a matrix that has a row at every multiple of a stride. Only some are its own.
class AddressedRows {
 public:
  explicit AddressedRows(const StridedRows& operand) : operand_(&operand) {
    const Strides& rows = operand.rows;
    int64_t last = 0;
    for (int d = 0; d < rows.rank; ++d) {
      unit_ = std::gcd(unit_, rows.strides[d]);
      last += (rows.sizes[d] - 1) * rows.strides[d];
    }
    count_ = last / std::max<int64_t>(unit_, 1) + 1;
  }

  Rows matrix() const { return {operand_->data, unit_, operand_->column_stride}; }
  int64_t count() const { return count_; }
  int64_t bytes() const { return list_.defined() ? static_cast<int64_t>(list_.nbytes()) : 0; }

  RowAddresses::List allocate_list(int64_t updates, at::Device device) {
    const bool wide = count_ > INT32_MAX;
    expect_scratch(updates * (wide ? 8 : 4), device);
    list_ = allocate_tensor({updates}, wide ? at::kLong : at::kInt, device);
    return {list_.mutable_data_ptr(), wide, std::max<int64_t>(unit_, 1)};
  }

 private:
  const StridedRows* operand_;
  int64_t unit_ = 0, count_;
  at::Tensor list_;
};

void scatter_listed_rows(const StridedScatter& scatter, at::Device device) {
  AddressedRows target(scatter.out);
  AddressedRows source(scatter.src);
  const RowAddresses addresses{.scatter = scatter,
                               .targets = target.allocate_list(scatter.updates, device),
                               .sources = scatter.src.rows.rank > 1
                                              ? source.allocate_list(scatter.updates, device)
                                              : RowAddresses::List{}};
  const at::Tensor flag = write_row_addresses(addresses, target.bytes() + source.bytes(), device);

  ScatterProblem problem;
  problem.op = scatter.op;
  problem.dtype = scatter.dtype;
  problem.reduce = scatter.reduce;
  problem.include_self = scatter.include_self;
  problem.width = scatter.width;
  problem.index = {.values = {addresses.targets.data, addresses.targets.wide},
                   .length = scatter.updates,
                   .slots = target.count()};
  problem.src = source.matrix();
  problem.self = problem.out = target.matrix();
  problem.in_place = scatter.in_place;
  problem.prior_fault = fault_address(flag);
  problem.source_rows = {addresses.sources.data, addresses.sources.wide};
  (scatter.out.rows.rank > 1 ? run_scatter_on_touched_slots : run_scatter)(problem, device);
}

}  // namespace

at::Tensor check_strided_indices(const StridedScatter& scatter, at::Device device) {
  return write_row_addresses({.scatter = scatter, .targets = {}, .sources = {}}, 0, device);
}

void scatter_by_address(const StridedScatter& scatter, at::Device device) {
  run_or_fall_back([&] { scatter_listed_rows(scatter, device); },
                   [&] {
                     scatter_in_passes(scatter, device);
                     return true;
                   });
}

}  // namespace torchops::ops
