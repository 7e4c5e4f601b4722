// Runs folded scatter problems on either device.
#include "ops/scatter/launch.h"

#include "cpu/common/runtime.h"
#include "cpu/scatter/scatter.h"
#include "cuda/scatter/index_checks.h"
#include "cuda/scatter/scatter.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/routing.h"
#include "ops/scatter/passes.h"
#include "ops/scatter/strided.h"

namespace torchops::ops {
namespace {

// With this many slots, both devices' planners take the problem for sparse: the CPU's then chooses
// `hashed` or `sorted`, and CUDA's `counted` and `sorted` leave out the empty slots.
int64_t slots_that_look_sparse(int64_t updates) { return 16 * updates + 1024; }

// Above this, `sorted` groups the updates sooner than `counted`.
constexpr int64_t kMaxCountedAddresses = 1 << 19;

void plan_and_scatter(const ScatterProblem& problem, at::Device device, std::string_view forced) {
  const auto expect = [&](const PlanSummary& plan) {
    if (problem.computed == nullptr) expect_scratch(plan.scratch_bytes, device);
  };
  if (device.is_cpu()) {
    const auto plan = cpu::plan_scatter(problem, cpu::thread_count(), forced);
    expect(plan.summary);
    if (explain_only(plan.summary)) return;
    if (const auto fault = cpu::scatter(problem, plan)) raise_index_error(*fault);
    return;
  }
  CudaCall call(device);
  if constexpr (kWithCuda) {
    const ScatterPlan plan = plan_scatter(problem, call.context().limits, forced);
    expect(plan.summary);
    if (explain_only(plan.summary)) return;
    cuda::scatter(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
    call.finish();
  }
}

std::string_view sparse_cuda_strategy(const ScatterProblem& problem, at::Device device) {
  const CudaCall call(device);
  const bool counts =
      problem.index.updates() <= kMaxCountedAddresses && forced_strategy() != "sorted" &&
      plan_scatter(problem, call.context().limits, "counted").summary.strategy == "counted";
  return counts ? "counted" : "sorted";
}

// The passes check source rows, but trust their offsets.
void check_offsets_and_run_passes(ScatterProblem problem, at::Device device) {
  at::Tensor flag;
  if (problem.source_limit > 0 && problem.groups.offsets) {
    const CudaCall call(device);
    flag = allocate_tensor({1}, at::kInt, device).zero_();
    problem.prior_fault = flag.const_data_ptr<int32_t>();
    if constexpr (kWithCuda) {
      cuda::check_offsets(problem.source_op, problem.groups.offsets, problem.index.keys() + 1,
                          problem.index.updates(), flag.mutable_data_ptr<int32_t>(),
                          call.context());
    }
    call.finish();
  }
  scatter_in_passes(strided_problem(problem), device);
}

void take_on_cuda(const TakeProblem& problem, const TakePlan& plan, at::Device device) {
  if (explain_only(plan.summary)) return;
  CudaCall call(device);
  if constexpr (kWithCuda) {
    cuda::take(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
    call.finish();
  }
}

}  // namespace

void run_scatter(const ScatterProblem& problem, at::Device device) {
  run_or_fall_back([&] { plan_and_scatter(problem, device, forced_strategy()); },
                   [&] {
                     if (problem.computed != nullptr) return false;
                     check_offsets_and_run_passes(problem, device);
                     return true;
                   });
}

void run_scatter_on_touched_slots(const ScatterProblem& problem, at::Device device) {
  ScatterProblem sparse = problem;
  sparse.in_place = true;
  sparse.index.slots = std::max(problem.index.slots, slots_that_look_sparse(problem.index.length));
  plan_and_scatter(sparse, device, device.is_cpu() ? "" : sparse_cuda_strategy(sparse, device));
}

void run_take(const TakeProblem& problem, at::Device device) {
  if (device.is_cpu()) {
    if (explain_only({"take", 0, 0})) return;
    if (const auto fault = cpu::take(problem)) raise_index_error(*fault);
    return;
  }
  run_or_fall_back([&] { take_on_cuda(problem, plan_take(problem, forced_strategy()), device); },
                   [&] {  // Its scratch only serves to order the reads.
                     take_on_cuda(problem, {{"take", 1, 0}, {}}, device);
                     return true;
                   });
}

}  // namespace torchops::ops
