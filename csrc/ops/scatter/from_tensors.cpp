#include "ops/scatter/from_tensors.h"

#include "cpu/scatter/scatter.h"
#include "ops/assign/assign.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/int_arrays.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/rearrange.h"
#include "ops/runtime/storage_checks.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/copy_limits.h"
#include "ops/scatter/fold.h"
#include "ops/scatter/rescale.h"

namespace torchops::ops {
namespace {

bool is_same_memory(const at::Tensor& a, const at::Tensor& b) {
  return a.is_same(b) || (a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides() &&
                          a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg());
}

void check_has_slots(const char* op, const at::Tensor& table, int64_t dim) {
  TORCH_CHECK_INDEX(table.numel() > 0, op, "(): every index is out of range, because dim ", dim,
                    " has size 0");
}

// A kernel counts positions in its own order of the dims. On the CPU it costs nothing to look
// again, in the caller's order, once there is a fault.
template <typename Run>
void run_with_logical_positions(const char* op, const at::Tensor& index, int64_t slots, Run run) {
  try {
    run();
  } catch (const c10::IndexError&) {
    if (!index.is_cpu()) throw;
    const at::Tensor values = stored_part(index).resolve_neg().contiguous();
    const ScatterIndex flat{.values = int_array(values), .length = values.numel(), .slots = slots};
    if (const auto fault = cpu::check_index(op, flat, 0)) raise_index_error(*fault);
    throw;
  }
}

at::Tensor positions_of_nothing(const at::Tensor& self, int64_t dim, const at::Tensor& index) {
  const int64_t length = dim < index.dim() ? index.size(dim) : index.numel();
  return at::full(self.sizes(), length, self.options().dtype(at::kLong));
}

// Copies each operand that does not fit.
void scatter_folded(const ScatterOperands& call, const Folding& folding) {
  using enum Folding::Side;
  const auto& [out, self, dim, index, src, options, extras, in_place] = call;
  const bool as_real = options.reduce != ScatterReduce::Prod;
  const at::ScalarType type = self.scalar_type();
  ScatterProblem problem;
  problem.op = options.op;
  problem.dtype = dtype_of(options.op, as_real ? c10::toRealValueType(type) : type);
  problem.reduce = options.reduce;
  problem.include_self = options.include_self;
  problem.width = folding.width();
  problem.in_place = in_place;
  problem.prior_fault = extras.prior_fault;

  at::Tensor fitted_index = index;
  at::Tensor fitted_src = src;
  problem.index = folding.fit_index(fitted_index);
  problem.src = folding.fit(fitted_src, Updates);
  at::Tensor weights;
  if (extras.alpha != nullptr) {
    const at::Tensor one = at::ones({}, src.options().dtype(c10::toRealValueType(type)));
    weights =
        times_alpha(options.op, one, *extras.alpha).expand({problem.index.updates()}).contiguous();
    problem.weights = weights.const_data_ptr();
  }

  const bool reaches_all = folding.reaches_all_of(self);
  if (!reaches_all && !in_place) out.copy_(self);
  // If the kernel cannot write `out` with its strides, it writes a temporary that is copied back.
  const std::optional<Rows> out_rows = folding.rows(out, Table);
  at::Tensor stand_in = out_rows ? at::Tensor() : folding.allocate(out.options(), Table);
  problem.out = out_rows ? *out_rows : folding.fit(stand_in, Table);
  const std::optional<Rows> self_rows = in_place ? out_rows : folding.rows(self, Table);
  problem.self = self_rows.value_or(problem.out);
  if (!self_rows) {
    rearrange(folding.reached_part(out_rows ? out : stand_in, Table),
              folding.reached_part(self, Table));
  }

  at::Tensor positions;
  if (extras.positions != nullptr) {
    positions = folding.allocate(self.options().dtype(at::kLong), Table);
    problem.positions = positions.mutable_data_ptr<int64_t>();
  }

  run_with_logical_positions(options.op, index, problem.index.slots,
                             [&] { run_scatter(problem, call.self.device()); });

  if (!out_rows) rearrange(folding.reached_part(out, Table), stand_in);
  if (extras.positions == nullptr) return;
  if (reaches_all) {
    *extras.positions = positions.contiguous().view(self.sizes());
  } else {
    *extras.positions = positions_of_nothing(self, dim, index);
    folding.reached_part(*extras.positions, Table).copy_(positions);
  }
}

}  // namespace

void scatter_into(const at::Tensor& out, const at::Tensor& self, int64_t dim,
                  const at::Tensor& index, const at::Tensor& src, const ScatterOptions& options,
                  const ScatterExtras& extras) {
  // A copy-on-write tensor gets its own memory here, before any pointer is compared or kept.
  out.mutable_data_ptr();
  const bool in_place = is_same_memory(out, self);
  if (index.numel() == 0) {
    if (!in_place) out.copy_(self);
    if (extras.positions != nullptr) *extras.positions = positions_of_nothing(self, dim, index);
    return;
  }
  check_has_slots(options.op, self, dim);

  if (options.reduce == ScatterReduce::Set && extras.prior_fault == nullptr &&
      try_assign_elements(options.op, out, self, dim, index, src)) {
    return;
  }
  const ScatterOperands call{out, self, dim, index, src, options, extras, in_place};
  run_or_fall_back(
      [&] {
        const Folding folding(out, dim, index, src, options.reduce);
        if (!try_scatter_with_small_copies(call, folding)) scatter_folded(call, folding);
      },
      [&] { return try_scatter_in_passes(call); });
}

void scatter_into_shared(const at::Tensor& out, const at::Tensor& self, int64_t dim,
                         const at::Tensor& index, const at::Tensor& src,
                         const ScatterOptions& options, const ScatterExtras& extras) {
  out.mutable_data_ptr();
  const auto old = is_same_memory(out, self) ? c10::MaybeOwned<at::Tensor>::borrowed(self)
                                             : apart_from(out, self);
  scatter_into(out, *old, dim, *apart_from(out, index), *apart_from(out, src), options, extras);
}

at::Tensor take_from(const char* op, const at::Tensor& table, int64_t dim,
                     const at::Tensor& index) {
  using enum Folding::Side;
  check_storage(op, table, index);
  at::Tensor out = allocate_tensor(index.sizes(), table.scalar_type(), table.device());
  if (index.numel() == 0) return out;
  check_has_slots(op, table, dim);

  const Folding folding(table, dim, index, out, std::nullopt);
  at::Tensor fitted_index = index;
  at::Tensor fitted_table = table;
  at::Tensor written = folding.rows(out, Updates) ? out : folding.allocate(out.options(), Updates);
  const TakeProblem problem{.op = op,
                            .dtype = dtype_of(op, c10::toRealValueType(table.scalar_type())),
                            .width = folding.width(),
                            .index = folding.fit_index(fitted_index),
                            .table = folding.fit(fitted_table, Table),
                            .out = folding.fit(written, Updates)};
  run_with_logical_positions(op, index, problem.index.slots,
                             [&] { run_take(problem, table.device()); });
  if (!written.is_same(out)) rearrange(folding.reached_part(out, Updates), written);
  return out;
}

at::Tensor scatter_out(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                       const at::Tensor& src, const ScatterOptions& options,
                       const at::Tensor& out) {
  dim = check_scatter(self, dim, index, src, options);
  check_storage(options.op, self, index, src);
  at::Tensor result = output_for(options.op, self, out, {index, src});
  (out.defined() ? scatter_into_shared : scatter_into)(result, self, dim, index, src, options, {});
  return result;
}

std::tuple<at::Tensor, at::Tensor> scatter_with_positions(const at::Tensor& self, int64_t dim,
                                                          const at::Tensor& index,
                                                          const at::Tensor& src,
                                                          const ScatterOptions& options) {
  dim = check_scatter(self, dim, index, src, options);
  at::Tensor values = output_for(options.op, self, {}, {});
  at::Tensor positions;
  // Any nonzero byte is true, and all of those must tie.
  const auto ranked = [](const at::Tensor& terms) {
    return terms.scalar_type() == at::kBool ? terms.view(at::kByte).ne(0) : terms;
  };
  scatter_into(values, ranked(self), dim, index, ranked(src), options, {.positions = &positions});
  return {std::move(values), std::move(positions)};
}

}  // namespace torchops::ops
