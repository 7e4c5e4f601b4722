// The schemas and the CPU, CUDA and Meta kernels of reduce_axis and argreduce.
#include "ops/reduce/reduce.h"

#include <limits>

#include "core/numeric/exp_sum.h"
#include "core/problem/reduce_fold.h"
#include "core/problem/reduce_term.h"
#include "cpu/reduce/reduce.h"
#include "cuda/reduce/reduce.h"
#include "ops/reduce/shape.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/routing.h"
#include "ops/runtime/storage_checks.h"

namespace torchops::ops {
namespace {

// A checked call. `positions` is undefined, or has the strides of `out`.
struct ReduceCall {
  DimMask mask;
  Reduction reduction;
  const at::Tensor& out;
  const at::Tensor& positions;
  double correction = 1;
};

void run_reduce_problem(const ReduceProblem& problem, at::Device device) {
  const auto store_maxima = [&] {
    ReduceProblem maxima = problem;
    maxima.reduction = Reduction::Amax;
    run_reduce_problem(maxima, device);
  };
  if (device.is_cpu()) {
    if (problem.reduction == Reduction::LogSumExp) store_maxima();
    const cpu::ReducePlan plan = cpu::plan_reduce(problem, forced_strategy());
    if (!explain_only(plan.summary)) cpu::reduce(problem, plan);
    return;
  }
  CudaCall call(device);
  if constexpr (kWithCuda) {
    const ReducePlan plan = plan_reduce(problem, call.context().limits, forced_strategy());
    if (plan.reads_maxima) store_maxima();
    if (explain_only(plan.summary)) return;
    cuda::reduce(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
  }
}

// Complex tensors become real ones with doubled strides, except in a complex product and in the
// tests for zero. False if the dims do not fold into few enough axes.
bool fold_reduce_call(const at::Tensor& self, const ReduceCall& call, ReduceProblem& problem) {
  const DType in_type = *find_dtype(self.scalar_type());
  const DType out_type = *find_dtype(call.out.scalar_type());
  const bool is_norm = call.reduction == Reduction::Norm;
  const bool whole_elements = !is_sum(call.reduction) && !is_norm &&
                              (call.reduction != Reduction::Prod || is_complex(out_type));
  problem.reduction = call.reduction;
  problem.correction = call.correction;
  problem.in_type = whole_elements ? in_type : component_of(in_type);
  problem.out_type = whole_elements ? out_type : component_of(out_type);
  const int64_t in_scale = problem.in_type == in_type ? 1 : 2;
  const int64_t out_scale = problem.out_type == out_type ? 1 : 2;

  c10::SmallVector<Axis, Axes::kMax> kept;
  c10::SmallVector<Axis, Axes::kMax> reduced;
  if (in_scale == 2 && out_scale == 2) kept.push_back({2, 1, 1});
  if (in_scale == 2 && is_norm) reduced.push_back({2, 1, 0});
  const at::IntArrayRef sizes = self.sizes();
  const at::IntArrayRef strides = self.strides();
  const at::IntArrayRef out_strides = call.out.strides();
  size_t out_dim = out_strides.size();
  const bool keepdim = out_dim == sizes.size();
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (keepdim || !call.mask[dim]) --out_dim;
    if (call.mask[dim]) {
      reduced.push_back({sizes[dim], strides[dim] * in_scale, 0});
    } else {
      kept.push_back({sizes[dim], strides[dim] * in_scale, out_strides[out_dim] * out_scale});
    }
  }
  problem.in = self.const_data_ptr();
  problem.out = call.out.mutable_data_ptr();
  if (call.positions.defined()) problem.positions = call.positions.mutable_data_ptr<int64_t>();
  return fold_axes({kept.data(), kept.size()}, {reduced.data(), reduced.size()}, problem);
}

void fill_with_identity(const at::Tensor& out, Reduction reduction) {
  if (reduction == Reduction::LogSumExp) {
    out.fill_(-std::numeric_limits<float>::infinity());
    return;
  }
  if (reduction != Reduction::Mean && reduction != Reduction::Var && reduction != Reduction::Std) {
    out.fill_(reduction == Reduction::Prod || reduction == Reduction::All ? 1 : 0);
    return;
  }
  (out.is_complex() ? at::view_as_real(out) : out).fill_(std::numeric_limits<float>::quiet_NaN());
}

// The input as a type that the kernels read, for the few calls that they cannot run in place.
at::Tensor readable_input(const at::Tensor& self, Reduction reduction, at::ScalarType out_type) {
  if (is_statistic(reduction) && !self.is_complex() && self.scalar_type() != out_type) {
    const bool widens = (self.scalar_type() == at::kHalf || self.scalar_type() == at::kBFloat16) &&
                        out_type == at::kFloat;
    return widens && reduction != Reduction::LogSumExp ? self : self.to(out_type);
  }
  if (at::isFloat8Type(self.scalar_type())) {
    return readable_input(self.to(at::kFloat), reduction, out_type);
  }
  // The kernels would skip only the NaN part of a complex number, and no NaN in a sum to bool.
  if (reduction == Reduction::Nansum && (self.is_complex() || out_type == at::kBool)) {
    return readable_input(at::where(self.isnan(), 0, self), Reduction::Sum, out_type);
  }
  if (self.scalar_type() == at::kComplexDouble && out_type == at::kBool) return self.to(at::kBool);
  return self;
}

void run_reduce_call(const at::Tensor& input, ReduceCall call) {
  if (call.out.numel() == 0) return;
  if (input.numel() == 0) return fill_with_identity(call.out, call.reduction);
  const at::ScalarType out_type = call.out.scalar_type();
  const at::Tensor self = readable_input(input, call.reduction, out_type);
  if (out_type == at::kBool) {
    using enum Reduction;
    if (is_sum(call.reduction) || call.reduction == Amax) call.reduction = Any;
    if (call.reduction == Prod || call.reduction == Amin) call.reduction = All;
  } else if (self.is_complex() && !call.out.is_complex() && call.reduction != Reduction::Norm) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  } else if (call.out.is_complex() && !self.is_complex()) {
    call.out.zero_();  // A sum writes only the real parts.
  }

  ReduceProblem problem;
  if (fold_reduce_call(self, call, problem)) {
    TORCH_CHECK(problem.reduction != Reduction::LogSumExp || problem.terms <= kMaxExpSumTerms,
                "reduce_axis(): logsumexp takes at most 2^43 terms, but got ", problem.terms);
    return run_reduce_problem(problem, self.device());
  }

  // Too many axes: a copy with the kept dims first folds to one axis of each kind.
  at::DimVector order;
  DimMask mask;
  for (const bool is_reduced : {false, true}) {
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
      if (call.mask[dim] != is_reduced) continue;
      mask[order.size()] = is_reduced;
      order.push_back(dim);
    }
  }
  const at::Tensor permuted = self.permute(order).contiguous();
  const auto sizes = reduced_sizes(permuted.sizes(), mask, /*keepdim=*/false);
  run_reduce_call(permuted,
                  {mask, call.reduction, call.out.view(sizes), call.positions, call.correction});
}

at::Tensor reduce_axis_kernel(const at::Tensor& self, at::IntArrayRef dims, std::string_view reduce,
                              bool keepdim, std::optional<at::ScalarType> dtype,
                              const at::Scalar& correction) {
  const Reduction reduction = parse_reduce_axis_name(reduce);
  return reduce_axis(self, dims, reduction, keepdim, dtype,
                     check_correction(correction, reduction));
}

std::tuple<at::Tensor, at::Tensor> argreduce_kernel(const at::Tensor& self, int64_t dim,
                                                    std::string_view reduce, bool keepdim) {
  return argreduce(self, dim, parse_argreduce_name(reduce), keepdim);
}

// detops::_plan_reduction: the CUDA plan of a CPU tensor's reduction on a device with `limits`, as
// its strategy and numbers by name. It lets the planner be tested without a GPU.
std::tuple<std::string, c10::Dict<std::string, int64_t>> plan_reduction(const at::Tensor& self,
                                                                        at::IntArrayRef dims,
                                                                        std::string_view reduce,
                                                                        at::IntArrayRef limits) {
  TORCH_CHECK(
      limits.size() == 3 && limits[0] > 0 && limits[1] >= kReduceThreads && self.numel() > 0,
      "_plan_reduction(): expected the limits of a device and a tensor with elements");
  const Reduction reduction = reduce == "max" ? Reduction::ArgMax : parse_reduce_axis_name(reduce);
  const DimMask mask = reduced_dims(dims, self.dim());
  const at::Tensor out =
      allocate_tensor(reduced_sizes(self.sizes(), mask, /*keepdim=*/false),
                      check_reduction(self, dims, mask, reduction, std::nullopt), self.device());
  ReduceProblem problem;
  TORCH_CHECK(fold_reduce_call(self, {mask, reduction, out, at::Tensor()}, problem),
              "_plan_reduction(): too many axes");
  const DeviceLimits device{static_cast<int>(limits[0]), static_cast<int>(limits[1]),
                            static_cast<int>(limits[2])};
  const ReducePlan plan = plan_reduce(problem, device, forced_strategy());
  const ReduceGrid& grid = plan.grid;
  c10::Dict<std::string, int64_t> numbers;
  for (const auto& [name, number] : std::initializer_list<std::pair<const char*, int64_t>>{
           {"launches", plan.summary.launches},
           {"scratch_bytes", plan.summary.scratch_bytes},
           {"width", grid.width.count},
           {"lanes", grid.lanes()},
           {"teams", grid.teams},
           {"outputs_per_block", grid.outputs_per_block},
           {"tiles", grid.tiles},
           {"splits", grid.splits()}}) {
    numbers.insert(name, number);
  }
  return {std::string(plan.summary.strategy), numbers};
}

at::Tensor reduce_axis_meta(const at::Tensor& self, at::IntArrayRef dims, std::string_view reduce,
                            bool keepdim, std::optional<at::ScalarType> dtype,
                            const at::Scalar& correction) {
  const Reduction reduction = parse_reduce_axis_name(reduce);
  check_correction(correction, reduction);
  const DimMask mask = reduced_dims(dims, self.dim());
  const at::ScalarType type = check_reduction(self, dims, mask, reduction, dtype);
  return self.new_empty_symint(reduced_sizes(self.sym_sizes(), mask, keepdim), type);
}

std::tuple<at::Tensor, at::Tensor> argreduce_meta(const at::Tensor& self, int64_t dim,
                                                  std::string_view reduce, bool keepdim) {
  const DimMask mask = reduced_dims(dim, self.dim());
  check_reduction(self, dim, mask, parse_argreduce_name(reduce), std::nullopt);
  const auto sizes = reduced_sizes(self.sym_sizes(), mask, keepdim);
  return {self.new_empty_symint(sizes), self.new_empty_symint(sizes, at::kLong)};
}

}  // namespace

at::Tensor reduce_axis(const at::Tensor& self, at::IntArrayRef dims, Reduction reduction,
                       bool keepdim, std::optional<at::ScalarType> dtype, double correction,
                       const at::Tensor& offered) {
  check_storage("reduce_axis", self);
  const DimMask mask = reduced_dims(dims, self.dim());
  const at::ScalarType type = check_reduction(self, dims, mask, reduction, dtype);
  at::Tensor out = allocate_result(reduced_sizes(self.sizes(), mask, keepdim), type, self, offered);
  run_reduce_call(self, {mask, reduction, out, at::Tensor(), correction});
  return out;
}

std::tuple<at::Tensor, at::Tensor> argreduce(const at::Tensor& self, int64_t dim,
                                             Reduction reduction, bool keepdim,
                                             const at::Tensor& offered_values,
                                             const at::Tensor& offered_indices) {
  check_storage("argreduce", self);
  const DimMask mask = reduced_dims(dim, self.dim());
  const at::ScalarType type = check_reduction(self, dim, mask, reduction, std::nullopt);
  const auto sizes = reduced_sizes(self.sizes(), mask, keepdim);
  at::Tensor values = allocate_result(sizes, type, self, offered_values);
  at::Tensor indices = allocate_result(sizes, at::kLong, self, offered_indices);
  run_reduce_call(self, {mask, reduction, values, indices});
  return {std::move(values), std::move(indices)};
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def(
      "reduce_axis(Tensor self, int[1] dim, str reduce=\"sum\", bool keepdim=False, *, "
      "ScalarType? dtype=None, Scalar correction=1) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "argreduce(Tensor self, int dim, str reduce=\"max\", bool keepdim=False) -> "
      "(Tensor values, Tensor indices)",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_plan_reduction(Tensor self, int[1] dim, str reduce, int[] limits) -> (str, Dict(str, int))",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(plan_reduction)));
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    m.impl("reduce_axis", torch::dispatch(key, TORCH_FN(reduce_axis_kernel)));
    m.impl("argreduce", torch::dispatch(key, TORCH_FN(argreduce_kernel)));
  }
  m.impl("reduce_axis", torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(reduce_axis_meta)));
  m.impl("argreduce", torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(argreduce_meta)));
}

}  // namespace torchops::ops
